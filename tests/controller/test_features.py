"""It is still pytest, under both start methods."""

from xml.etree import ElementTree

import pytest
import torch
from inner_run import Project
from needs import HAS_SUBTESTS


@pytest.fixture(scope="module", params=["fork", "spawn"])
def method(request):
    return request.param


@pytest.fixture(scope="module")
def run(method, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp(method))
    project.copy("features")
    options = ["--dist-world-size=2", f"--dist-start-method={method}", "--dist-device=cpu"]
    strict = ["-Werror::ResourceWarning", "-Werror::pytest.PytestUnraisableExceptionWarning"]
    return project.run(*options, "--basetemp=base", "--durations=3", "-rX", *strict)


def test_each_test_gets_its_own_result(run):
    expected = {name: "skipped" if "skipped" in name else "passed" for name in run.cases}
    if not HAS_SUBTESTS:
        expected["test_subtests"] = "skipped"
    assert run.outcomes == expected
    assert len(expected) == 36
    assert run.status == 0


def test_every_rank_ran_the_body(run):
    assert sorted(path.name for path in run.log.parent.glob("ran-*")) == ["ran-0", "ran-1"]


def test_skips_give_their_reason_and_ranks(run):
    assert run.cases["test_skipped_by_all"].message == "why"
    assert run.cases["test_skipped_by_one"].message == "only here (rank 1)"
    assert run.cases["test_skipped_method"].message == "from unittest"
    for name in ("test_skipped_for_size", "test_skipped_for_min_size"):
        assert run.cases[name].message == "needs 3 ranks, and --dist-world-size is 2"
    assert "XPASS test_features.py::test_unexpected_pass - perhaps" in run.output


def test_fixtures_end_with_their_scope_in_every_process(run):
    def events(where):
        return (run.log.parent / f"events-{where}").read_text().splitlines()

    assert events("controller") == ["class up", "first", "last", "class down"]
    on_ranks = ["session up", "class up", "between", "class down", "after", "session down"]
    assert events(0) == events(1) == on_ranks


def test_ranks_are_reused_unless_isolated(run):
    before, alone, after = (
        (run.log.parent / f"pid-{name}-1").read_text() for name in ("before", "alone", "after")
    )
    assert before == after != alone


def test_output_is_labelled_by_rank(run):
    output = run.cases["test_output"].output
    for rank in range(2):
        assert f"[rank {rank}] out of {rank}\n" in output
        assert f"[rank {rank}] err \N{REPLACEMENT CHARACTER} <&>\n" in output
        assert output.count(f"log of {rank}") == 1
    assert "out of" not in run.output


def test_a_warning_from_every_rank_shows_once(run):
    assert run.output.count("UserWarning: from every rank") == 1


def test_terminal_and_junit_say_what_ran(run, method):
    line = f"device cpu, backend gloo, world size 2, start method {method}, torch "
    assert f"distparallel: {line}{torch.__version__}" in run.output
    found = [(p.get("name"), p.get("value")) for p in ElementTree.parse(run.junit).iter("property")]
    assert {("dist_backend", "gloo"), ("dist_start_method", method)} <= set(found)
    assert found.count(("answer", "42")) == 1
    assert "slowest 3 durations" in run.output


THREE_TESTS = """
    import pytest

    def test_first(world):
        print("hello from", world.rank, end="")

    def test_second(world):
        import torch.distributed as dist
        assert world.rank != 1
        dist.barrier()

    def test_third(world):
        assert world.size == 4

    def test_ordinary():
        pass
"""


def test_stopping_at_a_failure_then_running_it_again(project):
    project.write(test_three=THREE_TESTS)
    first = project.run("-x", "-s", "--dist-device=cpu")
    assert (first.status, first.outcomes) == (1, {"test_first": "passed", "test_second": "failed"})
    assert all(f"\n[rank {rank}] hello from {rank}\n" in first.output for rank in range(4))
    assert project.run("--lf", "--dist-device=cpu").outcomes == {"test_second": "failed"}


def test_selecting_and_listing(project):
    project.write(test_three=THREE_TESTS)
    listed = project.run("--collect-only", "-q", "-m", "world", "-k", "not second").output
    assert [line for line in listed.splitlines() if "::" in line] == [
        "test_three.py::test_first",
        "test_three.py::test_third",
    ]
    assert project.run("-k", "nothing").status == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_run_without_distributed_tests_pays_nothing(project):
    project.write(
        test_three=THREE_TESTS,
        test_free="""
            import os, sys, psutil

            def test_ordinary_run():
                assert "torch" not in sys.modules
                assert not psutil.Process().children()
                assert type(os.environ) is os._Environ
        """,
    )
    run = project.run("-k", "ordinary", "--dist-world-size=4", new_interpreter=True)
    assert run.status == 0
    assert "distparallel:" not in run.output
