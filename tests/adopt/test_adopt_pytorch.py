import pytest
from adopted_projects import ADOPT, add_deepspeed, add_pytorch, left_to_own_harness

pytest.importorskip("expecttest", reason="PyTorch's harness imports it")
from watched_runs import LOOPBACK


@pytest.fixture(scope="module")
def run(module_project):
    add_pytorch(module_project, "compared", "per_test", "per_class", "exits")
    # Whether ranks can be forked depends on all that the harness imports, torch included.
    options = *ADOPT, "--dist-world-size=3", "--tb=short", "-v"
    return module_project.run(*options, env=LOOPBACK, new_interpreter=True)


@pytest.mark.slow
def test_outcomes_equal_those_of_the_own_harness(run, project):
    add_pytorch(project, "compared")
    own = project.run(env={"GLOO_SOCKET_IFNAME": "lo"})
    assert "distparallel:" not in own.output
    assert set(own.outcomes.values()) == {"passed", "skipped"}
    for name, case in own.cases.items():
        assert (run.cases[name].outcome, run.cases[name].message) == (case.outcome, case.message)


def test_importing_the_harness_leaves_ranks_forkable(run):
    assert "start method fork" in run.output


def test_hooks_run_once_in_the_parent_and_each_body_in_new_processes(run, module_project):
    assert run.outcomes["test_hooks_turn_1"] == run.outcomes["test_hooks_turn_2"] == "passed"
    events = [line.split() for line in (module_project.folder / "events").read_text().splitlines()]
    one_test = ["setUp", "body", "body", "body", "tearDown"]
    assert [event for event, _ in events] == ["setUpClass", *one_test, *one_test]
    assert {int(pid) for event, pid in events if event != "body"} == {run.process.pid}
    assert len({pid for event, pid in events if event == "body"}) == 6


@pytest.mark.parametrize(
    ("name", "outcome", "message"),
    [
        ("fails_on_one_rank", "failed", "rank 1: AssertionError"),
        ("fails_in_a_subtest", "failed", "rank 1: AssertionError"),
        ("deadlocks", "failed", "deadlock"),
        ("watched_deadlock", "failed", "deadlock"),
        ("overruns", "failed", "within 1 s"),
        ("second_rank_is_killed", "failed", "rank 1 died: SIGKILL"),
        ("second_rank_exits", "failed", "rank 1: SystemExit: 3"),
        ("skip_hides_no_failure", "failed", "rank 1: ValueError: the real trouble"),
        ("skips_with_a_reason", "skipped", "no widget here"),
        ("second_rank_skips", "skipped", "small world size. (rank 1)"),
        ("beyond_the_cap", "skipped", "needs 4 ranks, and --dist-world-size is 3"),
        ("never_runs", "skipped", "setUp started no processes"),
        ("expected_failure", "xfailed", ""),
        ("unexpected_success", "failed", "Unexpected success"),
        ("skip_is_no_expected_failure", "skipped", "no widget here"),
        ("xfail_as_the_harness_raises", "xfailed", ""),
        ("warning_is_no_error", "passed", ""),
        ("fsdp_has_its_group", "passed", ""),
        ("1_leaves_state", "passed", ""),
        ("2_skips", "skipped", "odd world size"),
        ("3_finds_state", "passed", ""),
        ("4_fails", "failed", "rank 1: assert 1 == 0"),
        ("5_runs_after_a_failure", "passed", ""),
        ("class_has_new_ranks", "passed", ""),
        ("class_deadlocks", "failed", "deadlock"),
        ("subclass_has_its_own_size", "passed", ""),
        ("skipped_while_joining", "skipped", "backend is not available"),
        ("exit_after_the_test", "passed", ""),
        ("sudden_exit_waits_for_nothing", "passed", ""),
        ("childs_exit_is_its_own", "passed", ""),
        ("sudden_exit_with_a_skip_code", "skipped", "odd world size"),
        ("bad_status_after_the_test", "failed", "SystemExit: 4"),
        ("exit_in_place_of_the_test", "failed", "rank 1: SystemExit: 0"),
        ("exit_inside_the_test", "failed", "rank 1: SystemExit: 0"),
        ("sudden_exit_inside_the_test", "failed", "rank 1 died"),
        ("exit_hides_no_failure", "failed", "rank 1: AssertionError: the real trouble"),
        ("sudden_exit_hides_no_failure", "failed", "rank 1: AssertionError: the real trouble"),
        ("exit_of_a_classes_worker", "failed", "SystemExit: 0"),
    ],
)
def test_verdict(run, name, outcome, message):
    case = run.cases[f"test_{name}"]
    assert case.outcome == outcome
    assert message in case.message


def test_a_failure_shows_the_line_and_each_ranks_output(run):
    case = run.cases["test_fails_on_one_rank"]
    assert "self.assertEqual(self.rank, 0)" in case.text
    assert "[rank 0] said by 0" in case.output
    assert "[rank 1] logged by 1" in case.output


def test_what_cannot_be_honoured_is_left_to_its_own_harness(run):
    assert left_to_own_harness(run) == {
        "TestForks": "its processes are forked, and so inherit what setUp did",
        "TestWatched": "its processes are forked, and so inherit what setUp did",
        "TestExitCodes": "its processes are meant to exit abnormally",
        "TestOwnChecks": "TestOwnChecks overrides _check_return_codes",
        "TestHandles": "TestHandles.setUp uses self.processes",
    }
    for name in ("forked", "exits_with_7", "own_checks", "handles"):
        assert run.outcomes[f"test_{name}"] == "passed"


@pytest.mark.slow
def test_spawned_ranks_run_both_harnesses(project):
    add_pytorch(project, "compared")
    add_deepspeed(project, "compared")
    names = ["test_passes", "test_fixtures_are_the_parents"]
    run = project.run(*ADOPT, "--dist-start-method=spawn", "-k", " or ".join(names))
    assert "start method spawn" in run.output
    assert "2 tests adopted, 0 watched" in run.output
    assert run.outcomes == dict.fromkeys(names, "passed")
