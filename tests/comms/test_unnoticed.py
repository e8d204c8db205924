"""A test can neither notice the plugin nor break it."""

import pytest
from inner_run import Project
from needs import needs_sim

DEADLOCK = "deadlock: no rank can proceed"


@pytest.fixture(scope="module", params=["cpu", pytest.param("sim", marks=needs_sim)])
def run(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp(request.param))
    project.copy("spied_on", "unnoticed")
    return project.run(f"--dist-device={request.param}", "--dist-world-size=2", "--dist-stall=0.1")


def test_the_plugin_calls_nothing_that_a_test_has_mocked(run):
    calls = (run.log.parent / "calls").read_text().splitlines()
    assert set(calls) == {"the test called time.sleep"}
    assert run.cases["test_is_probed_until_it_is_proved_stuck"].text.startswith(DEADLOCK)


def test_the_plugin_leaves_no_trace(run):
    failed = [name for name, outcome in run.outcomes.items() if outcome != "passed"]
    assert failed == ["test_is_probed_until_it_is_proved_stuck"]
