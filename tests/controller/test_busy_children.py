"""A test that waits for a busy child is not standing still. One whose child sleeps is."""

import pytest
from inner_run import Project, wait_for

OPTIONS = "--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.1"
# So that each wait can be shorter. It stays above the time between two readings of the load.
IMPATIENT = """
    from pytest_distparallel.comms import threads
    from pytest_distparallel.verdict import waiting

    threads._LOAD_INTERVAL, waiting.QUIET_PATIENCE = 0.5, 2
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("children"))
    project.copy("children")
    project.write(conftest=IMPATIENT)
    run = project.start(*OPTIONS)
    try:
        wait_for(lambda: "test_sleeping_child stands still" in run.output)
    finally:
        (project.folder / "seen").touch()
        run.finish()
    return run


def test_only_the_sleeping_child_is_told_of(run):
    assert run.output.count("stands still") == 1
    assert "rank 1  is asleep" in run.output.partition("stands still")[2]
    assert list(run.outcomes.values()) == ["passed"] * 6 + ["failed"] * 2


def test_the_deadline_holds_and_its_report_names_the_child(run):
    text = run.cases["test_endless_child"].text
    assert text.startswith("timeout: the test did not finish")
    assert "rank 1  has a child process that is computing" in text


def test_a_deadlock_is_still_proved(run):
    assert run.cases["test_deadlock_beside_a_busy_child"].text.startswith("deadlock: no rank")
