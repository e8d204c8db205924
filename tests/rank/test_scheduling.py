"""gloo's threads run under SCHED_BATCH, and nothing of the user's does."""

import os

from pytest_distparallel.rank import join

TESTS = """
    import os, pathlib, subprocess, sys, pytest, torch.distributed as dist

    def policies_of_gloo():
        tasks = pathlib.Path("/proc/self/task").iterdir()
        loops = [task for task in tasks if "gloo" in (task / "comm").read_text()]
        return {os.sched_getscheduler(int(task.name)) for task in loops}

    def test_only_gloos_threads(world):
        dist.barrier(dist.new_group())
        assert policies_of_gloo() == {os.SCHED_BATCH}
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
        child = [sys.executable, "-c", "import os; exit(os.sched_getscheduler(0))"]
        assert subprocess.run(child).returncode == os.SCHED_OTHER

    @pytest.mark.world(init_process_group=False)
    def test_the_users_own_choice():
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        dist.init_process_group("gloo")
        dist.barrier()
        assert {os.sched_getscheduler(0), *policies_of_gloo()} == {os.SCHED_IDLE}
"""


def test_on_ranks(project):
    project.write(test_it=TESTS)
    run = project.run("--dist-device=cpu", "--dist-world-size=2")
    assert list(run.outcomes.values()) == ["passed"] * 2


def test_a_system_that_refuses_goes_on(monkeypatch):
    # No kernel has this policy, so the real call fails.
    monkeypatch.setattr(join.os, "SCHED_BATCH", 99)
    with join.making_patient_threads():
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
