"""Known failures and the report, in real runs on real ranks."""

import json
import signal

import pytest
from inner_run import Project, wait_for
from needs import needs_sim, needs_subtests

from pytest_distparallel.command import main
from pytest_distparallel.results import matrix, report
from pytest_distparallel.results.known_failures import baseline

EVERY_ENDING = """
    import os, pytest, torch, torch.distributed as dist
    from pytest_distparallel import WrongResult, unsupported

    def test_passed(world): pass
    def test_failed(world): assert world.rank == 0, "not first"
    def test_wrong(world): raise WrongResult("off by one")
    def test_unsupported(world): unsupported("no int3")
    def test_skipped(world): pytest.skip("not today")
    def test_crashed(world): world.rank and os._exit(0)
    def test_hung(world): dist.recv(torch.zeros(1), 1 - world.rank)
    def test_plain(): assert 1 == 2

    @pytest.mark.world(1)
    def test_alone(): pass

    @pytest.fixture
    def leaky():
        yield
        raise OSError("leak")

    def test_teardown(world, leaky): pass
"""
OUTCOMES = {
    "test_passed": "passed",
    "test_failed": "failed",
    "test_wrong": "wrong",
    "test_unsupported": "unsupported",
    "test_skipped": "skipped",
    "test_crashed": "crashed",
    "test_hung": "hung",
    "test_plain": "failed",
    "test_alone": "passed",
    "test_teardown": "failed",
}
TWO_RANKS = ("--dist-device=cpu", "--dist-world-size=2")


def entry(test, outcome="fail", conditions=""):
    return f"[[known_failure]]\ntest='{test}'\noutcome='{outcome}'\nreason='why'\n{conditions}\n"


def results(path):
    return {test.id.rpartition("::")[2]: test for test in report.load(path).tests}


def outcomes(path):
    return {name: test.outcome.value for name, test in results(path).items()}


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("endings"))
    project.write(test_it=EVERY_ENDING)
    project.run(*TWO_RANKS, "--dist-stall=0.2", "--dist-report=new/first.json")
    return project


def test_the_report_tells_the_endings_apart(endings):
    path = endings.folder / "new/first.json"
    assert outcomes(path) == OUTCOMES
    tests, run = results(path), report.load(path)
    assert [tests[f"test_{n}"].world_size for n in ("passed", "alone", "plain")] == [2, 1, None]
    assert tests["test_wrong"].message == "ranks 0, 1: off by one"
    assert tests["test_unsupported"].message == "no int3"
    assert "assert world.rank == 0" in tests["test_failed"].details
    assert tests["test_hung"].duration >= 0.2
    assert (run.environment.backend, run.complete, run.exit_status) == ("gloo", True, 1)


def test_a_baseline_makes_a_strict_run_green_and_is_no_regression(endings):
    first, second, known = (str(endings.folder / n) for n in ("new/first.json", "2.json", "k.toml"))
    main(["baseline", first, "-o", known])
    options = ["--dist-strict", f"--dist-known-failures={known}", f"--dist-report={second}"]
    assert endings.run(*TWO_RANKS, *options).status == 0
    failures = ("failed", "wrong", "crashed", "hung")
    assert outcomes(endings.folder / "2.json") == {
        name: "known_failure" if outcome in failures else outcome
        for name, outcome in OUTCOMES.items()
    }
    assert results(endings.folder / "2.json")["test_wrong"].fault == "wrong"
    assert main(["compare", first, second]) == 0
    # The deadlock ran again, so its fix will be noticed, and a second baseline says the same.
    hung = results(endings.folder / "2.json")["test_hung"]
    assert (hung.fault, hung.is_deadlock) == ("hung", True)
    assert "skip" not in baseline(report.load(endings.folder / "2.json"), keep_known=True)
    for path in (first, second):
        columns = matrix.columns_of({endings.folder / path: report.load(endings.folder / path)})
        [line] = [row for row in matrix.markdown(columns).splitlines() if r"test\_hung" in row]
        assert r"<br>rank 0 waits in recv \#1 from rank 1" in line
        assert line.count(r"test\_it.py:11") == 2
        assert hung.where_it_hung in matrix.page(columns)


@needs_sim
def test_a_baseline_expects_a_deadlock_of_the_device(project):
    source = """
        import torch, torch.distributed as dist

        def test_it(world):
            if world.rank {}:
                dist.all_reduce(x := torch.ones(1, device=world.device))
                x.item()
    """
    options = "--dist-device=sim", "--dist-world-size=2", "--dist-strict"
    project.write(test_it=source.format("== 1"))
    project.run(*options, "--dist-report=first.json")
    main(["baseline", str(project.folder / "first.json"), "-o", str(project.folder / "k.toml")])
    options += ("--dist-known-failures=k.toml",)
    expected = project.run(*options)
    assert (expected.outcomes, expected.status) == ({"test_it": "xfailed"}, 0)
    project.write(test_it=source.format("in (0, 1)"))
    assert project.run(*options).status == pytest.ExitCode.TESTS_FAILED


def test_stale_entries_fail_a_strict_run_under_xdist(project):
    project.write(
        conftest="def pytest_distparallel_known_failures(): return ['known.toml']",
        test_it="""
            import pytest

            @pytest.mark.world(1, 2)
            def test_sized(world): assert world.size == 1
            def test_fixed(world): pass
        """,
    )
    (project.folder / "known.toml").write_text(
        entry("*::test_sized", conditions="world_size=2\nbackend='gloo'")
        + entry("test_it.py::test_fixed")
        + entry("test_it.py::test_gone")
        + entry("*", "skip", "device='xpu'")
    )
    run = project.run(*TWO_RANKS, "-p", "xdist", "-n2", "--dist-strict", "--dist-report=r.json")
    assert run.status == 1
    assert [line for line in run.output.splitlines() if line.startswith("known.toml")] == [
        "known.toml, entry 2 (test_it.py::test_fixed): test_it.py::test_fixed now passes",
        "known.toml, entry 3 (test_it.py::test_gone): matches no test",
    ]
    assert outcomes(project.folder / "r.json") == {
        "test_sized[world1]": "passed",
        "test_sized[world2]": "known_failure",
        "test_fixed": "passed",
    }
    assert report.load(project.folder / "r.json").exit_status == 1


def test_ctrl_c_leaves_a_report_of_what_finished(project):
    project.write(
        test_it="""
            import pathlib, time

            def test_first(world): pass
            def test_endless(world):
                pathlib.Path("started").touch()
                time.sleep(600)
        """
    )
    run = project.start(*TWO_RANKS, "--dist-report=r.json")
    wait_for((project.folder / "started").exists)
    run.process.send_signal(signal.SIGINT)
    run.finish()
    assert outcomes(project.folder / "r.json") == {"test_first": "passed"}
    assert report.load(project.folder / "r.json").complete is False


@pytest.mark.parametrize(
    ("arguments", "reported"),
    [
        ([], {"a/test_a.py::test_gone", "b/test_gone.py", "*::test_gone"}),
        (["a"], {"a/test_a.py::test_gone"}),
        (["b"], {"b/test_gone.py"}),
        (["-k", "test_a"], set()),
        (["a/test_a.py::test_a"], set()),
    ],
)
def test_an_entry_is_unmatched_only_where_the_run_looked(project, arguments, reported):
    for folder in "ab":
        (project.folder / folder).mkdir()
        project.write(**{f"{folder}/test_{folder}": f"def test_{folder}(): pass"})
    patterns = ["a/test_a.py::test_gone", "b/test_gone.py", "*::test_gone", "suites/collectives"]
    (project.folder / "k.toml").write_text("".join(map(entry, patterns)))
    run = project.run("--dist-known-failures=k.toml", *arguments)
    assert {p for p in patterns if f"({p}): matches no test" in run.output} == reported
    assert run.status == 0


def test_an_entry_whose_path_no_file_can_have_is_unmatched(project):
    project.write(test_a="def test_a(): pass")
    (project.folder / "k.toml").write_text(entry("long" * 100 + ".py::test_a"))
    run = project.run("--dist-known-failures=k.toml")
    assert run.status == 0 and "::test_a): matches no test" in run.output


def test_a_skipped_module_does_not_make_its_entries_stale(project):
    project.write(test_a="def test_a(): pass", test_b="import pytest; pytest.importorskip('nil')")
    (project.folder / "k.toml").write_text(entry("test_b.py::test_b") + entry("*::test_b"))
    run = project.run("--dist-known-failures=k.toml", "--dist-strict", "--dist-report=r.json")
    assert run.status == 0
    assert outcomes(project.folder / "r.json") == {"test_b.py": "skipped", "test_a": "passed"}


def test_reruns_and_collection_errors_give_one_result_each(project):
    project.write(
        test_broken="import nothing_of_this_name",
        test_it="""
            import os, pytest
            tries = []

            @pytest.mark.flaky(reruns=1)
            def test_second_time():
                tries.append(1)
                assert len(tries) == 2

            def test_moves():
                os.chdir("..")
        """,
    )
    project.run("-p", "rerunfailures", "--continue-on-collection-errors", "--dist-report=r.json")
    assert outcomes(project.folder / "r.json") == {
        "test_broken.py": "failed",
        "test_second_time": "passed",
        "test_moves": "passed",
    }
    assert "nothing_of_this_name" in results(project.folder / "r.json")["test_broken.py"].message
    assert json.loads((project.folder / "r.json").read_text())["environment"] is None


@needs_subtests
def test_subtests_give_one_result_for_their_test(project):
    project.write(
        test_it="""
            import pytest

            def test_one_part_fails(subtests):
                with subtests.test(): assert False
            def test_one_part_skips(subtests):
                with subtests.test(): pytest.skip()
        """
    )
    project.run("--dist-report=r.json")
    assert outcomes(project.folder / "r.json") == {
        "test_one_part_fails": "failed",
        "test_one_part_skips": "passed",
    }


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--dist-known-failures=k.toml", "k.toml, entry 1 (t): unknown key 'colour'"),
        ("--dist-known-failures=absent.toml", "absent.toml: No such file"),
        ("--dist-known-failures=/dev/zero", "/dev/zero is too large: the limit is 256 MiB"),
        ("--dist-report=.", "it is a folder"),
        ("--dist-report=k.toml/r.json", "k.toml is not a writable folder"),
    ],
)
def test_a_bad_file_is_a_usage_error_before_any_test(project, option, message):
    (project.folder / "k.toml").write_text(entry("t", conditions="colour=1"))
    run = project.run(option)
    assert run.status == pytest.ExitCode.USAGE_ERROR and message in run.output
