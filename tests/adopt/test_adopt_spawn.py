import shutil
import sys

import pytest
from adopted_projects import ADOPT, PROJECTS

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
LEAVING = "distparallel: leaving "


def add_spawn(project, *names):
    shutil.copy(PROJECTS / "spawn" / "early.py", project.folder)
    for name in names:
        shutil.copy(PROJECTS / "spawn" / f"{name}.py", project.folder / f"test_spawn_{name}.py")


def said_at_once(run):
    lines = [line for line in run.output.splitlines() if line.startswith(LEAVING)]
    return [tuple(line.removeprefix(LEAVING).split(" to its own harness: ")) for line in lines]


@pytest.fixture(scope="module")
def run(module_project):
    add_spawn(module_project, "compared", "seeded", "adopted")
    early = {"PYTEST_ADDOPTS": "-p early"}
    return module_project.run(*ADOPT, "-p", "timeout", "--tb=short", env=early)


@pytest.mark.slow
def test_outcomes_equal_those_under_torch(run, project):
    add_spawn(project, "compared", "seeded")
    own = project.run(env=LOOPBACK)
    assert "distparallel:" not in own.output
    assert set(own.outcomes.values()) == {"passed"}
    assert own.outcomes.items() <= run.outcomes.items()


def test_only_what_should_fail_does(run):
    failed = "failed"
    assert {name: outcome for name, outcome in run.outcomes.items() if outcome != "passed"} == {
        "test_second_worker[raises]": failed,
        "test_second_worker[crashes]": failed,
        "test_second_worker[returns]": failed,
        "test_wrong_exception_is_expected": failed,
        "test_xfail_names_torchs_exception": "xfailed",
        "test_deadlock": failed,
        "test_deadlock_is_swallowed": failed,
        "test_deadlock_is_not_the_expected_failure": failed,
        "test_open_transfer[isend]": failed,
        "test_overruns": failed,
        "test_overruns_after_its_workers": failed,
    }
    assert "start method fork" in run.output
    assert "adopted nothing" not in run.output
    assert "PytestWarning: unfinished communication" in run.output


@pytest.mark.parametrize(
    ("name", "message", "text"),
    [
        ("second_worker[raises]", "rank 1: assert 1 == 0", "ProcessRaisedException"),
        ("second_worker[crashes]", "rank 1 died: SIGSEGV", "ProcessExitedException"),
        ("second_worker[returns]", "rank 0: RuntimeError", "finished"),
        ("deadlock", "deadlock", "rank 0  waits in recv #1 from rank 1"),
        ("deadlock_is_swallowed", "deadlock", "test_spawn_adopted.py:26"),
        ("open_transfer[isend]", "unfinished communication", "unmatched send #1"),
        ("overruns", "timeout", "time.sleep(600)"),
        ("overruns_after_its_workers", "Timeout", "time.sleep(600)"),
    ],
)
def test_diagnosis(run, name, message, text):
    case = run.cases[f"test_{name}"]
    assert message in case.message
    assert text in case.text


def test_each_cause_for_leaving_is_said_once_and_as_it_happens(run):
    expected = [
        ("a call of spawn", "during collection"),
        ("test_left_queue", "a queue"),
        ("test_left_tensor", "a tensor"),
        ("test_left_not_joined", "join=False"),
        ("test_left_forked[1]", "start_method='fork'"),
        ("test_left_unpicklable", "cannot be pickled"),
        ("test_left_thread", "another thread"),
        ("test_left_on_a_rank", "on a rank"),
    ]
    for (what, reason), (name, words) in zip(said_at_once(run), expected, strict=True):
        assert what.endswith(name)
        assert words in reason
    assert run.output.rindex(LEAVING) < run.output.index("= FAILURES =")
    assert "left 2 tests of test_spawn_adopted.py to their own harness" in run.output


def test_a_worker_starts_afresh_though_no_import_has_touched_a_library(project):
    project.write(
        helper="OPERATORS, MODE = {}, 'default'",
        conftest="""
        import helper

        def pytest_configure():
            helper.MODE = "configured"
        """,
        test_another="import helper; helper.OPERATORS['abs'] = abs",
        test_it="""
        import os, warnings, helper, pytest, torch.multiprocessing as mp

        IMPORTED_BY = os.getpid()

        def look(rank):
            assert (helper.OPERATORS, helper.MODE, IMPORTED_BY) == ({}, "default", os.getpid())
            with pytest.raises(UserWarning):
                warnings.warn("forbidden")

        def test_it():
            mp.spawn(look)
        """,
    )
    run = project.run(*ADOPT, "-v", env={"PYTHONWARNINGS": "error:forbidden"})
    assert run.outcomes == {"test_it": "passed"}
    assert "start method fork," in run.output
    assert not said_at_once(run)
    assert "ranks replaced" not in run.output


def test_xdist_says_it_before_the_test_ends_and_that_nothing_was_adopted(project):
    project.write(
        test_left="""
        import pathlib, pytest

        @pytest.mark.parametrize("turn", range(4))
        def test_left(turn):
            from torch.multiprocessing import start_processes

            start_processes(print, start_method="fork")
            while not any("leaving" in log.read_text() for log in pathlib.Path().glob("*.log")):
                pass
        """
    )
    run = project.run(*ADOPT, "-p", "xdist", "-n2")
    assert run.status == 0
    assert len(said_at_once(run)) == 1
    assert "--dist-adopt adopted nothing" in run.output


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_function_of_the_script_that_runs_pytest(project, method):
    project.write(
        script="""
        import sys, pytest

        def work(rank):
            assert "pytest_distparallel.rank.serve" in sys.modules

        if __name__ == "__main__":
            sys.exit(pytest.main(sys.argv[3:]))
        """,
        test_main="""
        def test_main():
            import __main__
            from torch.multiprocessing import spawn

            spawn(__main__.work)
        """,
    )
    launcher = (sys.executable, "script.py")
    run = project.run(*ADOPT, f"--dist-start-method={method}", launcher=launcher)
    assert run.outcomes == {"test_main": "passed"}
    assert not said_at_once(run)
