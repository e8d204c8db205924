"""A hang tells its story, and one that cannot be proved says why."""

import re

import pytest
from inner_run import Project, wait_for

DEADLOCK = "deadlock: no rank can proceed"
SCREEN = 40
OPTIONS = "--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.1", "--dist-timeout=90"
STORIES = {
    "test_extra_call": (
        "last calls in the default group:...#6   all_reduce in log_metrics...in forward"
        "...<- the callers part here...stack of rank 0:...in test_extra_call...in backward"
    ),
    "test_extra_call_in_another_group": "last calls in group...<- the callers part here",
    "test_ddp_with_a_hook": "waits in all_reduce...for DDP(Linear)",
    "test_ddp": "waits in all_reduce...for DDP(Linear)",
    "test_thread": 'other threads that communicate:...rank 0  has "saver" waiting in barrier #1',
    "test_deep": "more frames",
    "test_store": "rank 1  waits in store.wait for the key 'ready'",
    "test_future": "rank 0  waits in all_reduce #1",
    "test_bare_future": "rank 1  waits in a future",
    "test_after_an_error_on_every_rank": "rank 0  waits in all_reduce #2",
} | {
    f"test_idle[{helper}]": "rank 1  waits in barrier #1"
    for helper in ("listener", "mp_listener", "heartbeat", "named", "consumer", "executor", "pool")
}


@pytest.fixture(scope="module", params=["default", "all"])
def run(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("hangs"))
    project.copy("hangs")
    return project.run(*OPTIONS, f"--dist-checks={request.param}", "--dist-idle-thread=poller *")


@pytest.mark.parametrize("test", STORIES)
def test_the_deadlock_is_proved_and_told_on_a_screen(run, test):
    text = run.cases[test].text
    assert text.startswith(DEADLOCK)
    assert re.search(".*".join(map(re.escape, STORIES[test].split("..."))), text, re.S), text
    assert len(text.splitlines()) <= SCREEN
    assert "distributed_c10d.py" not in text


def test_a_wait_that_can_end_is_no_deadlock(run):
    others = [outcome for name, outcome in run.outcomes.items() if name not in STORIES]
    assert others == ["passed"] * 5


@pytest.mark.parametrize(
    ("option", "shown", "hidden"),
    [
        ("--tb=short", "in backward\n    all_reduce(torch.ones(1))", "def backward"),
        ("--tb=long", "def backward():\n  >       all_reduce(torch.ones(1))", "c10d"),
        ("--tb=native", 'test_hangs.py", line', "def backward"),
        ("--tb=line", DEADLOCK, "c10d"),
        ("--full-trace", "distributed_c10d.py", "pluggy"),
    ],
)
def test_stacks_follow_pytests_style(project, option, shown, hidden):
    project.copy("hangs")
    output = project.run(*OPTIONS, option, "-q", "test_hangs.py::test_extra_call").output
    assert shown in output
    assert hidden not in output


def test_an_installed_library_is_part_of_the_story(project):
    (library := project.folder / "site-packages").mkdir()
    (library / "trainer.py").write_text(
        "import torch.distributed as dist\n"
        "def sync(): dist.barrier()\n"
        "def step(): sync()\n"
        "def save(): sync()\n"
        "def fit(rank): step(), rank or save(), step()\n"
    )
    project.write(test_it="import trainer\ndef test_it(world): trainer.fit(world.rank)")
    text = project.run(*OPTIONS, env={"PYTHONPATH": str(library)}).cases["test_it"].text
    assert re.search(r"#2  barrier in save, trainer.py:4 +barrier in step, trainer.py:3 +<-", text)
    assert "trainer.py:5 in fit" in text


def test_a_deadlock_leads_with_its_cause_and_keeps_the_users_frames(project):
    (library := project.folder / "site-packages").mkdir()
    nested = (f"def f{n}(then): f{n + 1}(then)\n" for n in range(12))
    (library / "trainer.py").write_text("".join(nested) + "def f12(then): then()")
    project.write(
        test_it="""
            import pytest, torch, torch.distributed as dist, trainer

            @pytest.mark.world(4)
            def test_it(world):
                mesh, x = world.mesh(dp=2, pp=2), torch.ones(1)
                dp, pp = mesh.get_all_groups()

                def training_step():
                    trainer.f0(lambda: world.rank == 3 and dist.all_reduce(x, group=pp))

                dist.all_reduce(x, group=dp)
                trainer.f0(training_step)
                (dist.send if world.rank % 2 else dist.recv)(x, world.rank ^ 1, pp)
                dist.all_reduce(x, group=dp)
        """
    )
    text = (
        project.run(*OPTIONS[:1], *OPTIONS[2:], env={"PYTHONPATH": str(library)})
        .cases["test_it"]
        .text
    )
    _, first, second, behind, mesh, *_ = text.splitlines()
    assert re.match(r"  rank 3  waits in all_reduce #1 of the pp group", first)
    assert re.match(r"  rank 2  waits in recv #1 from rank 3", second)
    assert behind == "  ranks 0, 1  wait in other calls, behind those above"
    assert mesh == "In the mesh, rank 3 is (dp=1, pp=1); rank 2 is (dp=1, pp=0)."
    assert "last calls in the pp group of ranks 2, 3" in text
    assert "dp group" not in text and "stack of rank 0" not in text
    assert "in training_step" in text.partition("stack of rank 3")[2]
    assert "more frames" in text


def test_a_rank_that_computes_is_not_said_to_sleep(project):
    project.write(
        test_it="""
            import time, pytest, torch.distributed as dist

            @pytest.mark.world(2, timeout=2)
            @pytest.mark.parametrize("how", ["computing", "asleep"])
            def test_it(world, how):
                while world.rank:
                    how == "asleep" and time.sleep(60)
                dist.barrier()
        """
    )
    run = project.run(*OPTIONS)
    for how in ("computing", "asleep"):
        assert f"rank 1  is {how}" in run.cases[f"test_it[{how}]"].text


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "1"]], ids=["alone", "xdist"])
def test_a_standstill_that_cannot_be_proved_is_told_while_it_lasts(project, workers):
    project.write(
        test_it="""
            import os, threading, time, torch.distributed as dist

            def watch():
                while not os.path.exists("seen"):
                    time.sleep(0.05)
                dist.barrier()

            def test_it(world):
                if world.rank:
                    thread = threading.Thread(target=watch, name="watcher")
                    thread.start(), thread.join()
                else:
                    dist.barrier()
        """
    )
    run = project.start(*OPTIONS, *workers)
    try:
        wait_for(lambda: "watcher" in run.output)
    finally:
        (project.folder / "seen").touch()
        run.finish()
    assert run.outcomes == {"test_it": "passed"}
    assert run.output.count("test_it.py::test_it stands still") == 1
    assert re.search(r'has a thread that could still act, "watcher" +test_it.py:', run.output)
