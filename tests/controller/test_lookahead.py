"""The next test begins while the last is being reported, unless that could change a result."""

import pytest

TWO = ("--dist-device=cpu", "--dist-world-size=2")
TESTS = """
    import pathlib, pytest

    @pytest.mark.parametrize("number", range(5))
    def test_it(world, number):
        pathlib.Path(f"began{number}").touch()
        print("output of", number)
        assert number != 3
"""
# No hook: with one of the user's own, nothing is sent ahead.
SPY = """
    import pathlib, time, pytest
    from pytest_distparallel.controller.reports import Replay

    report = Replay.setup_and_call

    def slow_report(self, replaced):
        deadline = time.monotonic() + {patience}
        while self._item.name == "test_it[0]" and time.monotonic() < deadline:
            if pathlib.Path("began1").exists():
                pathlib.Path("overlapped").touch()
                time.sleep({pause})
                break
            time.sleep(0.01)
        report(self, replaced)

    Replay.setup_and_call = slow_report
"""


def begun(project):
    return sorted(int(file.name[-1]) for file in project.folder.glob("began*"))


def test_results_output_and_deadlines_stay_with_their_tests(project):
    project.write(conftest=SPY.format(patience=60, pause=4), test_it=TESTS)
    run = project.run(*TWO, "-x", "--dist-timeout=3")
    assert (project.folder / "overlapped").exists()
    assert list(run.outcomes.values()) == ["passed"] * 3 + ["failed"]
    assert begun(project) == [0, 1, 2, 3]
    for number, case in enumerate(run.cases.values()):
        assert case.output.count("output of") == case.output.count(f"output of {number}") > 0


@pytest.mark.parametrize("option", ["-s", "--pdb"])
def test_not_where_the_terminal_is_live(project, option):
    project.write(conftest=SPY.format(patience=0.5, pause=0), test_it=TESTS)
    assert project.run(*TWO, option, "-k", "not 3").status == 0
    assert not (project.folder / "overlapped").exists()


@pytest.mark.parametrize(
    "hook",
    [
        """
        def pytest_runtest_logfinish():
            time.sleep(0.3)
            pytest.exit("enough")
        """,
        """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol(item):
            if item.name != "test_it[0]":
                time.sleep(0.1)
                item.add_marker(pytest.mark.skip)
            return (yield)
        """,
        """
        def pytest_runtestloop(session):
            first, second, *_ = session.items
            session.config.hook.pytest_runtest_protocol(item=first, nextitem=second)
            time.sleep(0.3)
            return True
        """,
    ],
    ids=["stops the run", "marks the next test", "has a loop of its own"],
)
def test_not_where_a_hook_could_keep_the_next_test_from_running(project, hook):
    project.write(conftest="\n        import time, pytest" + hook, test_it=TESTS)
    project.run(*TWO)
    assert begun(project) == [0]
