"""Each launcher, with the real library."""

import re

import pytest
from watched_runs import ADOPT, LOOPBACK, lines_of

pytestmark = pytest.mark.slow
LAUNCHERS = [
    *("torchrun", "accelerate", "elastic_launch", "processes"),
    *("spawn_with_a_queue", "script_on_each_rank"),
]


@pytest.fixture(scope="module")
def run(module_project):
    pytest.importorskip("accelerate")
    module_project.copy("script", "launchers")
    return module_project.run(*ADOPT, "-v", "--dist-trace=traces", env=LOOPBACK)


def assert_deadlock(case):
    assert case.outcome == "failed"
    assert case.message.startswith("deadlock: no rank can proceed")
    first, second = lines_of("deadlock")
    assert re.search(f"rank 0  waits in all_reduce .* {first}\n", case.text)
    assert re.search(f"rank 1  waits in recv .* {second}\n", case.text)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_correct_script_passes(run, launcher):
    assert run.outcomes[f"test_{launcher}[correct]"] == "passed"


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_deadlock_is_proved_with_the_scripts_lines(run, launcher):
    assert_deadlock(run.cases[f"test_{launcher}[deadlock]"])


def test_the_end_says_what_was_watched_and_why(run):
    assert "distparallel: 0 tests adopted, 12 watched\n" in run.output
    assert "their own harness: elastic_launch started its processes" in run.output
    assert "their own harness: spawn's arguments hold a queue" in run.output


def test_each_world_has_a_trace(run, module_project):
    traces = {file.name: file.read_text() for file in module_project.folder.glob("traces/*world1*")}
    assert len(traces) == 12
    for name, text in traces.items():
        assert '"name":"all_reduce"' in text
        assert ('"unfinished":true' in text) == ("deadlock" in name)


@pytest.mark.parametrize("name", ["correct", "deadlock"])
def test_lightning_runs_pytest_again(project, name):
    pytest.importorskip("lightning")
    project.copy("script", "lightning_again")
    # It runs the same command, so its two pytests would write one JUnit file.
    project.write(
        conftest="""
        import os, pytest

        @pytest.hookimpl(tryfirst=True)
        def pytest_configure(config):
            if os.environ.get("LOCAL_RANK") == "1":
                config.option.xmlpath = None
        """
    )
    options = *ADOPT, "-p", "timeout", "--timeout=200"
    run = project.run(*options, env=LOOPBACK | {"NAME": name}, new_interpreter=True)
    assert run.outcomes["test_pytest_is_alive"] == "passed"
    assert "1 watched: test_lightning_again.py::test_fabric" in run.output
    if name == "deadlock":
        assert_deadlock(run.cases["test_fabric"])
    else:
        assert run.status == 0
