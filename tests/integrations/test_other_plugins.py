"""Other plugins and tools, each for real."""

import json

import pytest
from inner_run import each_costly_start_method

TWO = ("--dist-device=cpu", "--dist-world-size=2")


@each_costly_start_method
def test_coverage_sees_what_one_rank_ran_even_before_a_crash(project, method):
    project.write(
        library="""
            def branch(rank):
                if rank == 1:
                    return "one"
                if rank == 5:
                    return "never"
                return "other"
        """,
        test_it="""
            import os, library

            def test_it(world):
                library.branch(world.rank)

            def test_crash(world):
                os.abort()
        """,
    )
    options = ["-p", "pytest_cov", "--cov=library", "--cov-report=json"]
    run = project.run(*TWO, *options, f"--dist-start-method={method}")
    assert run.outcomes == {"test_it": "passed", "test_crash": "failed"}
    measured = json.loads((project.folder / "coverage.json").read_text())["files"]["library.py"]
    assert measured["missing_lines"] == [6]
    assert [path.name for path in project.folder.glob(".coverage*")] == [".coverage"]


def test_pytest_timeout_sets_the_deadline(project):
    project.write(
        test_it="""
            import time, pytest

            def test_from_the_option(world):
                time.sleep(1000 * world.rank)

            @pytest.mark.timeout(1.5, method="thread", func_only=True)
            def test_from_the_marker(world):
                time.sleep(1000)

            @pytest.fixture
            def slow():
                time.sleep(2.5)
                yield
                time.sleep(2.5)

            @pytest.mark.timeout(2, func_only=True)
            def test_fixtures_are_not_counted(world, slow):
                pass

            def test_ordinary():
                time.sleep(1000)
        """
    )
    cases = project.run(*TWO, "-p", "timeout", "--timeout=1").cases
    assert "did not finish within 1 s" in cases["test_from_the_option"].text
    assert "did not finish within 1.5 s" in cases["test_from_the_marker"].text
    assert cases["test_fixtures_are_not_counted"].outcome == "passed"
    assert "from pytest-timeout" in cases["test_ordinary"].text


def test_reruns_repeat_the_whole_world(project):
    project.write(
        test_it="""
            import os, pathlib, pytest, torch.distributed as dist

            def attempt(name, rank):
                with pathlib.Path(f"{name}{rank}").open("a") as file:
                    file.write("x")
                    count = file.tell()
                dist.barrier()
                return count

            def test_flaky(world):
                count = attempt("flaky", world.rank)
                if world.rank == 1 and count == 1:
                    os.abort()
                assert world.rank == 0 or count == 3

            @pytest.mark.flaky(reruns=5, only_rerun=["OSError"])
            def test_not_that_kind(world):
                attempt("kind", world.rank)
                raise ValueError
        """
    )
    run = project.run(*TWO, "-p", "rerunfailures", "-p", "xdist", "--reruns=2")
    assert "start method fork" in run.output
    assert "test_it.py RR.F" in run.output
    counts = [(project.folder / name).read_text() for name in ("flaky0", "flaky1", "kind0")]
    assert counts == ["xxx", "xxx", "x"]


def test_the_thread_of_rerunfailures_hides_no_deadlock_on_spawned_ranks(project):
    project.write(
        test_it="""
            import threading, torch.distributed as dist

            def test_it(world):
                assert any("run_server" in thread.name for thread in threading.enumerate())
                if world.rank == 0:
                    dist.barrier()
        """
    )
    plugins = "-p", "rerunfailures", "-p", "xdist"
    run = project.run(*TWO, *plugins, "--dist-start-method=spawn", "--dist-timeout=30")
    assert "deadlock: no rank can proceed" in run.output


@each_costly_start_method
def test_shuffled_tests_and_hypothesis_keep_ranks_in_step(project, method):
    project.write(
        test_it="""
            import random, pytest, torch.distributed as dist
            from hypothesis import given, settings, strategies

            def agreed(value):
                values = [None, None]
                dist.all_gather_object(values, value)
                return values[0] == values[1]

            @pytest.mark.parametrize("index", range(8))
            def test_shuffled(world, index):
                assert agreed(index) and not agreed(random.random())

            @settings(max_examples=20)
            @given(strategies.lists(strategies.integers()), strategies.text())
            def test_examples(world, numbers, text):
                assert agreed((numbers, text))

            @given(strategies.integers())
            def test_falsified(world, number):
                assert world.rank == 0 or abs(number) < 100
                dist.barrier()
        """
    )
    plugins = ["-p", "randomly", "-p", "hypothesispytest", "-p", "no:cacheprovider"]
    run = project.run(*TWO, *plugins, "--randomly-seed=3", f"--dist-start-method={method}")
    failed = run.cases.pop("test_falsified")
    assert set(run.outcomes.values()) == {"passed"}
    shuffled = [name for name in run.cases if "shuffled" in name]
    assert len(shuffled) == 8 and shuffled != sorted(shuffled)
    assert failed.text.startswith("rank 1 failed:")
    assert "[rank 1] Falsifying example: " in failed.output


SNAPSHOTS = '''
import pytest
from expecttest import assert_expected_inline

@pytest.mark.world(1, 2)
def test_grows(world):
    assert_expected_inline("one\\ntwo\\nthree", """{}""")

def test_disagrees(world):
    assert_expected_inline(str(world.rank), """0""")

def test_after_new_ranks(world):
    assert_expected_inline(f"size {{world.size}}", """{}""")
'''


@pytest.mark.parametrize(
    "options",
    [pytest.param(["--dist-start-method=spawn"], marks=pytest.mark.slow), ["-p", "xdist", "-n2"]],
)
def test_each_snapshot_is_accepted_once(project, options):
    project.write(test_it=SNAPSHOTS.format("", "old"))
    run = project.run(*TWO, *options, env={"EXPECTTEST_ACCEPT": "1"})
    assert sorted(run.outcomes.values()) == ["failed", "passed", "passed", "passed"]
    assert "ranks disagree on the snapshot" in run.cases["test_disagrees"].text
    expected = SNAPSHOTS.format("\\\none\ntwo\nthree", "size 2")
    assert (project.folder / "test_it.py").read_text() == expected
