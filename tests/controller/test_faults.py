"""Every fault ends in one verdict that names the rank and the line, and the run goes on.

The timeout is left at its default, which is longer than these tests wait for a run.
"""

import re

import pytest
from inner_run import COSTLY_START_METHODS, EXHAUSTIVE, Project, marked_lines
from needs import needs_subtests, needs_visible_reduction

DEADLOCK = "deadlock: no rank can proceed"
DISAGREE = "ranks disagree on collective #1 of the default group"

# What each report must contain, in this order. `...` stands for any text.
ON_TWO_RANKS = {
    "test_assert_while_the_other_waits": [
        "rank 1 failed:...assert [1] != [1]...rank 0  waits in barrier #1 of the default group"
    ],
    "test_every_rank_fails_alike": ["ranks 0, 1 failed:...ValueError: everywhere"],
    "test_segfault": ["rank 1 died: SIGSEGV...ctypes.string_at(0)...rank 0...barrier #1"],
    "test_exit_zero": ["rank 1 died: exit status 0...os._exit(0)"],
    "test_killed": ["rank 1 died: SIGKILL...its last call was all_reduce #1"],
    "test_skip_beside_a_failure": ["rank 1 failed:...but here...rank 0  skipped the test (not"],
    "test_skip_beside_a_barrier": [DEADLOCK, "rank 0  skipped the test...disagreed on whether"],
    "test_omitted_collective": [
        DEADLOCK,
        "rank 0  waits in all_reduce #4 of the default group, float32[8]",
        "rank 1  finished the test after 3 collectives",
    ],
    "test_raises_on_one_rank": [DEADLOCK, "rank 1  waits in broadcast #1...rank 0  finished"],
    "test_receive_cycle": [DEADLOCK, "rank 0  waits in recv #1 from rank 1...#1 from rank 0"],
    "test_unmatched_send": [DEADLOCK, "rank 0  waits in send #1 to rank 1 with tag 7"],
    "test_different_collectives": [DEADLOCK, "in all_reduce #1...in barrier #1...disagree"],
    "test_different_shapes": [DISAGREE, "float32[800]...float32[8]...gloo aborts...SIGABRT"],
    "test_different_dtypes_of_one_size": [DISAGREE, "float32[8]...int32[8]"],
    "test_wrong_order_across_groups": [DEADLOCK, "rank 0  waits in barrier #1 of...rank 1  waits"],
    "test_omitted_new_group": [DEADLOCK, "rank 0  waits in new_group for ranks 0, 1"],
    "test_omitted_functional_collective": [DEADLOCK, "rank 0  waits in all_reduce #1"],
    "test_unfinished_send": ["unfinished communication...rank 0  issued an unmatched send #1"],
    "test_deadline_with_the_gil_held": ["within 2 s...rank 1  does not answer...stack of rank 1"],
    "test_deadline_when_stopped": ["within 2 s...rank 1  is stopped by a signal"],
    "test_deadline_in_a_fixture": ["within 2 s...(in setup)...stack of ranks 0, 1:...in hangs"],
}
ON_FOUR_RANKS = {
    "test_one_of_four_omits": [
        f"{DEADLOCK}\n  ranks 0, 2, 3  wait in all_reduce #4 of the default group, float32[8]   ",
        "\n  rank 1         finished the test after 3 collectives",
    ],
    "test_dtensor_in_a_subgroup": [
        DEADLOCK,
        "rank 2...all_gather #2 of the tp group of ranks 2, 3",
    ],
    "test_pipeline": [DEADLOCK, "rank 1  waits in recv...from rank 0"],
    "test_lost_peer_is_wrapped": ["rank 3 died: exit status 1...lost a peer in barrier #1"],
    "test_ddp": [DEADLOCK, "ranks 1-3  wait in all_reduce"],
    "test_receive_from_nobody": [DEADLOCK, "waits in recv #1 from any rank"],
    "test_transfer_too_large": ["ranks disagree on a transfer...float32[64]...float32[2]"],
    "test_failure_while_others_sleep": ["rank 2 failed:...ranks 0, 1, 3  are still running"],
    "test_values_differ": ["rank 0 failed:...rank 3 failed at the same line: assert 3 == -1"],
    "test_system_exit": ["rank 3 failed:...SystemExit"],
    "test_forked_child_cannot_speak_for_its_rank": ["ValueError: the rank itself"],
    "test_failure_with_endless_teardown": ["the real cause...did not get through teardown"],
    "test_crash_is_not_the_expected_exception": ["died: exit status 3"],
    "test_strict_unexpected_pass": ["[XPASS(strict)] was broken"],
    "test_read_error_is_no_lost_peer": ["rank 1 failed:"],
    "test_thread_is_stuck": [DEADLOCK, "rank 0...waits in recv #1 from rank 1"],
    "test_tags_after_a_bare_initialisation": [DEADLOCK, "with tag 1...with tag 2"],
    "test_xfail_call_hides_no_failure": ["rank 1 failed:"],
}


def assert_reports(run, scenario, test, parts):
    case = run.cases[test]
    assert case.outcome == "failed"
    pattern = ".*".join(map(re.escape, "...".join(parts).split("...")))
    assert re.search(pattern, case.text, re.DOTALL), case.text
    for place in marked_lines(scenario, test):
        assert place in case.text


@pytest.fixture(scope="module", params=COSTLY_START_METHODS)
def two(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp(request.param))
    project.copy("faults")
    method = f"--dist-start-method={request.param}"
    return project.run("--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.2", method)


@pytest.fixture(scope="module", params=["fork", pytest.param("forkserver", marks=EXHAUSTIVE)])
def four(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp(request.param))
    project.copy("more_faults")
    method = f"--dist-start-method={request.param}"
    return project.run("--dist-device=cpu", "--dist-stall=0.2", method)


@pytest.mark.parametrize("test", ON_TWO_RANKS)
def test_fault_on_two_ranks(two, test):
    assert_reports(two, "faults", test, ON_TWO_RANKS[test])


def test_a_failure_a_crash_and_a_deadlock_on_spawned_ranks(project):
    tests = ["test_assert_while_the_other_waits", "test_segfault", "test_omitted_collective"]
    project.copy("faults")
    options = ["--dist-device=cpu", "--dist-world-size=2", "--dist-start-method=spawn"]
    run = project.run(*options, *(f"test_faults.py::{test}" for test in tests))
    for test in tests:
        assert_reports(run, "faults", test, ON_TWO_RANKS[test])


def test_the_other_tests_get_their_true_results(two):
    others = {name: outcome for name, outcome in two.outcomes.items() if name not in ON_TWO_RANKS}
    assert others == {
        "test_successor_is_clean": "passed",
        "test_expected_crash": "xfailed",
        "test_inherited": "passed",
        "test_inherited_again": "passed",
    }
    assert two.status == 1


def test_the_summary_line_names_the_cause(two):
    assert "FAILED test_faults.py::test_segfault - rank 1 died: SIGSEGV" in two.output
    assert two.cases["test_every_rank_fails_alike"].text.count("E       ValueError") == 1


def test_output_from_before_a_crash_is_kept(two):
    assert "[rank 1] last words" in two.cases["test_segfault"].output


def test_a_rank_that_failed_tears_its_fixtures_down(two):
    assert (two.log.parent / "torn-down-1").exists()


@pytest.mark.parametrize("test", ON_FOUR_RANKS)
def test_fault_on_four_ranks(four, test):
    assert_reports(four, "more_faults", test, ON_FOUR_RANKS[test])


@pytest.mark.slow
def test_ways_in_which_four_spawned_ranks_end(project):
    """Each fault costs four imports of torch, so these are the ones that the process bears on."""
    tests = ["test_one_of_four_omits", "test_lost_peer_is_wrapped", "test_system_exit"]
    tests += ["test_forked_child_cannot_speak_for_its_rank", "test_failure_with_endless_teardown"]
    project.copy("more_faults")
    options = ["--dist-device=cpu", "--dist-stall=0.2", "--dist-start-method=spawn"]
    run = project.run(*options, *(f"test_more_faults.py::{test}" for test in tests))
    for test in tests:
        assert_reports(run, "more_faults", test, ON_FOUR_RANKS[test])


@needs_visible_reduction
def test_ranks_that_ask_for_different_reductions(four):
    assert_reports(four, "more_faults", "test_different_reductions", [DISAGREE, "ranks 1-3...MAX"])


@needs_subtests
def test_a_subtest_that_fails_on_one_rank(four):
    parts = ["rank 2 failed:...assert (1, 2) != (1, 2)...contains 1 failed subtest"]
    assert_reports(four, "more_faults", "test_failed_subtest", parts)


def test_fixtures_exceptions_are_errors_as_in_pytest(four):
    for test, text in (
        ("test_setup_error", "rank 1 failed in setup"),
        ("test_teardown_error", "rank 1 failed in teardown"),
        ("test_ordinary_at_the_end", "ValueError: ending on 0"),
    ):
        assert four.cases[test].outcome == "error"
        assert text in four.cases[test].text
    assert four.outcomes["test_before_the_end"] == "passed"


def test_xfail_covers_any_rank_and_any_fault(four):
    assert four.outcomes["test_expected_failure"] == "xfailed"
    assert four.outcomes["test_expected_deadlock"] == "xfailed"
    assert "assert not ['one']" in four.cases["test_records_a_problem"].text


def test_a_flood_of_output_is_cut_and_says_so(four):
    output = four.cases["test_flood"].output
    assert re.search(
        r"the start.*\.\.\. 104,\d{3},\d{3} bytes of output cut.*the end", output, re.S
    )
    assert len(output) < 2_000_000


def test_diagnosis_can_be_left_to_the_deadline(project):
    project.copy("faults")
    options = ["--dist-device=cpu", "--dist-world-size=2", "--dist-stall=off", "--dist-timeout=2"]
    text = project.run(*options, "-k", "receive_cycle").cases["test_receive_cycle"].text
    assert text.startswith("timeout: the test did not finish within 2 s")
    assert "waits in recv #1 from rank 1" in text


def test_odd_ways_to_lose_a_result(project):
    project.write(
        conftest="""
            import pytest

            @pytest.hookimpl(wrapper=True)
            def pytest_runtest_makereport(call):
                report = yield
                if call.excinfo and call.excinfo.errisinstance(NotImplementedError):
                    report.outcome = "skipped"
                return report
        """,
        test_it="""
            import os, time, pytest

            @pytest.mark.parametrize("size", ["large-v2", "v2"])
            @pytest.mark.parametrize("model", ["gpt", "gpt-large"])
            def test_same_id_twice(world, model, size):
                open(f"ran {model} {size}", "w").close()

            def test_turned_into_a_skip(world):
                raise NotImplementedError

            def test_exit_beside_a_death(world):
                if world.rank == 1:
                    os._exit(3)
                time.sleep(0.5)
                pytest.exit("done", returncode=0)
        """,
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=2")
    assert len(list(project.folder.glob("ran *"))) == 4
    assert "1 failed, 4 passed, 1 skipped" in run.output
    assert run.status != 0
