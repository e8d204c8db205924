"""world(may_die=...): the survivors decide the test."""

import pytest
from inner_run import Project, on_cpu_and_sim


@pytest.fixture(scope="module", params=on_cpu_and_sim(also_under="forkserver"))
def run(request, tmp_path_factory):
    device, method = request.param
    project = Project(tmp_path_factory.mktemp("deaths"))
    project.copy("deaths")
    options = f"--dist-device={device}", f"--dist-start-method={method}", "--dist-timeout=60"
    return project.run(*options, "--dist-strict")


def test_each_ends_as_its_name_says(run):
    assert run.outcomes == {name: name.split("_")[1] for name in run.cases}
    assert len(run.cases) == 25
    assert "PytestWarning" not in run.output


@pytest.mark.parametrize(
    ("test", "message", "text"),
    [
        ("survivor_is_wrong", "assert 5 == 6", "As may_die allows, rank 1 died: SIGKILL"),
        ("another_rank_dies", "rank 2 died", "finished the test"),
        ("all_die", "died: exit status 0", "But a rank must survive."),
        ("assertion_on_a_rank_that_then_dies", "assert 1 != 1", "rank 1 died"),
        ("survivor_hangs", "deadlock", "all_reduce #2 of group"),
        ("survivor_hangs_in_a_new_default_group", "deadlock", "ranks 0, 2  wait in"),
        ("survivor_waits_for_the_dead_to_make_a_group", "deadlock", "new_group for ranks 0-3"),
        ("survivors_disagreed_before_the_death", "ranks disagree", "rank 0 "),
        ("the_dead_rank_disagreed", "ranks disagree on collective #1", "int32[4]"),
        ("exit_in_place_of_a_failure[sys]", "assert 1 != 1", "rank 1 died"),
        ("exit_in_place_of_a_failure[os]", "assert 1 != 1", "rank 1 died"),
        ("exit_on_a_thread_after_judging_an_error", "another error was expected", "rank 1 died"),
        ("teardown_before_one_that_exits[sys]", "assert 1 != 1", "rank 1 died"),
        ("teardown_before_one_that_exits[os]", "assert 1 != 1", "rank 1 died"),
        ("case_whose_clean_up_exits", "1 == 1", "rank 1 died"),
    ],
)
def test_a_failure_names_its_cause(run, test, message, text):
    case = run.cases[f"test_failed_{test}"]
    assert message in case.message
    assert text in case.text


def test_a_rank_that_the_test_lacks_is_named(run):
    assert "may_die names rank 4" in run.cases["test_error_no_such_rank"].text
