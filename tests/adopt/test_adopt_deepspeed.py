import json

import pytest
from adopted_projects import ADOPT, add_deepspeed, left_to_own_harness

pytest.importorskip("pytest_timeout")
pytest.importorskip("xdist")

# Until pytest 8.4, a marker on the class did this.
DECLARE_FIXTURES = """
def pytest_pycollect_makeitem(collector, name, obj):
    if hasattr(obj, "is_dist_fixture") and hasattr(obj, "run"):
        pytest.register_fixture(name=name, func=obj, node=collector)
"""
TOO_LARGE = """
import harness, pytest

class TestLarge(harness.DistributedTest):
    world_size = 4

    @pytest.mark.xfail
    def test_large(self):
        pass
"""
KNOWN_FAILURES = """
[[known_failure]]
test = "*::test_known_to_crash"
outcome = "fail"
reason = "it crashes"
world_size = 2
"""


@pytest.fixture(scope="module")
def run(module_project):
    """On an xdist worker, so that all that the main process says has come in reports."""
    add_deepspeed(module_project, "compared", "adopted")
    (module_project.folder / "known.toml").write_text(KNOWN_FAILURES)
    return module_project.run(
        *ADOPT,
        *("-p", "timeout", "-p", "xdist", "-n1", "-v"),
        *("--dist-known-failures=known.toml", "--dist-report=report.json", "--tb=short"),
    )


def events(project, name):
    return (project.folder / f"{name}.events").read_text().split()


@pytest.fixture
def with_fixture_classes(project):
    """A project whose DistributedFixture classes pytest itself takes for fixtures."""
    if not hasattr(pytest, "register_fixture"):
        pytest.skip("needs pytest.register_fixture")
    add_deepspeed(project, "compared")
    with (project.folder / "conftest.py").open("a") as conftest:
        conftest.write(DECLARE_FIXTURES)
    return project


def test_outcomes_equal_those_of_the_own_harness(run, module_project, with_fixture_classes):
    own = with_fixture_classes.run()
    assert "distparallel:" not in own.output
    assert set(own.outcomes.values()) == {"passed", "failed", "error", "skipped", "xfailed"}
    assert {name: run.outcomes[name] for name in own.outcomes} == own.outcomes
    assert events(module_project, "token") == events(with_fixture_classes, "token") == ["parent"]
    assert events(module_project, "sizes") == events(with_fixture_classes, "sizes") == [*"1333"]


def test_new_ranks_get_the_same_port(run, module_project):
    """DeepSpeed names shared memory after it, and never removes that."""
    ports = events(module_project, "ports")
    assert ports == [ports[0]] * 4


def test_fixture_classes_are_adopted_and_xfail_excuses_no_lack_of_ranks(with_fixture_classes):
    with_fixture_classes.write(test_large=TOO_LARGE)
    options = ("--dist-strict", "--dist-world-size=3", "-k", "TestFixtures or TestLarge")
    run = with_fixture_classes.run(*ADOPT, *options)
    assert run.outcomes["test_loads_what_a_larger_world_saved"] == "passed"
    assert "rank 1: AssertionError: cannot save" in run.cases["test_broken_fixture"].message
    assert run.outcomes["test_large"] == "failed"
    assert "--dist-strict forbids the skip" in run.cases["test_large"].message


@pytest.mark.parametrize(
    ("name", "outcome", "message"),
    [
        ("new_ranks[1]", "passed", ""),
        ("new_ranks[2]", "passed", ""),
        ("same_ranks[0]", "passed", ""),
        ("same_ranks[1]", "passed", ""),
        ("ranks_draw_different_numbers", "passed", ""),
        ("plain_test_with_distributed_fixture", "passed", ""),
        ("variable[ADOPTED_OTHER]", "passed", ""),
        ("variable[ADOPTED_FLAVOUR]", "passed", ""),
        ("fails_at_the_second_size", "failed", "rank 1: assert 1 == 0"),
        ("broken_fixture", "error", "rank 1: AssertionError: cannot save"),
        ("deadlocks", "failed", "deadlock"),
        ("overruns", "failed", "within 0.5 s"),
        ("timeout_marker", "failed", "within 0.25 s"),
        ("raises_something_else", "failed", "ValueError"),
        ("xfails_itself", "xfailed", "known trouble"),
        ("known_to_crash", "xfailed", "it crashes"),
        ("skips", "skipped", "no widget here"),
        ("too_few_devices", "skipped", "needs 5 devices, and DeepSpeed finds 4"),
        ("has_no_size", "skipped", "lists no world size"),
        ("without_a_device", "skipped", "needs an accelerator"),
    ],
)
def test_verdict(run, name, outcome, message):
    case = run.cases[f"test_{name}"]
    assert case.outcome == outcome
    assert message in case.message


def test_what_cannot_be_honoured_is_left_to_its_own_harness(run):
    assert left_to_own_harness(run) == {
        "TestOwnLauncher": "TestOwnLauncher overrides _dist_run",
        "TestVariables": "ADOPTED_OF_A_LIBRARY was changed after collection, "
        "and is read when a process starts",
    }
    assert run.outcomes["test_own_launcher"] == "passed"
    assert run.outcomes["test_variable[ADOPTED_OF_A_LIBRARY]"] == "passed"


def test_the_report_tells_a_hang_from_a_failure(run, module_project):
    report = json.loads((module_project.folder / "report.json").read_text())
    tests = {test["id"].rpartition("::")[2]: test for test in report["tests"]}
    assert tests["test_deadlocks"]["outcome"] == "hung"
    assert tests["test_raises_something_else"]["outcome"] == "failed"
    assert tests["test_size_parameter[3]"]["world_size"] == 3
