import shutil
import sys

import pytest
from adopted_projects import ADOPT, PROJECTS
from watched_runs import LOOPBACK


def add_spawn(project, *names):
    shutil.copy(PROJECTS / "spawn" / "early.py", project.folder)
    for name in names:
        shutil.copy(PROJECTS / "spawn" / f"{name}.py", project.folder / f"test_spawn_{name}.py")


@pytest.fixture(scope="module")
def run(module_project):
    add_spawn(module_project, "compared", "seeded", "adopted")
    early = {"PYTEST_ADDOPTS": "-p early"}
    return module_project.run(*ADOPT, "-p", "timeout", "--tb=short", "-v", env=early | LOOPBACK)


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
    assert "tests adopted, 7 watched" in run.output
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


def test_the_reason_is_given_for_each_test_that_was_watched_instead(run):
    said = [line for line in run.output.splitlines() if line.startswith("distparallel: left ")]
    reasons = ["a queue", "a tensor", "join=False", "start_method='fork'", "output", "umask"]
    assert all(words in line for line, words in zip(said, reasons, strict=True))
    assert "left 2 tests of test_spawn_adopted.py to their own harness" in said[3]


def test_a_workers_output_reaches_its_report(run):
    output = run.cases["test_what_a_worker_sees"].output
    assert "said by 0" in output and "said by 1" in output
    assert "hidden by default" not in output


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
    assert "1 test adopted, 0 watched" in run.output
    assert "ranks replaced" not in run.output


def test_a_test_that_starts_no_process_gets_no_notice(project):
    project.write(
        test_twin="""
        from torch.testing._internal.common_distributed import MultiProcessTestCase

        class TestTwin(MultiProcessTestCase):
            def join_or_run(self, method):
                return method

            def test_it(self):
                pass
        """
    )
    run = project.run(*ADOPT, "-v")
    assert run.outcomes == {"test_it": "passed"}
    assert "own harness" not in run.output
    assert "distparallel: 0 tests adopted, 0 watched" in run.output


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
    assert "1 test adopted, 0 watched" in run.output
