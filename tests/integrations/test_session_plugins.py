"""Plugins that keep state for a session lose nothing, and turn no run green."""

import json

import pytest
from inner_run import COSTLY_START_METHODS
from needs import needs_sim

TWO = ("--dist-device=cpu", "--dist-world-size=2")
SNAPSHOTS = """
    import os, pytest, torch.distributed as dist
    from syrupy.extensions.single_file import SingleFileSnapshotExtension

    def test_ranks(world, snapshot):
        if os.environ.get("CRASH"):
            os.abort()
        assert world.size == snapshot
        assert {"é": [1]} == snapshot
        assert world.rank == snapshot(name=f"rank {world.rank}")
        assert b"\\xff" == snapshot(extension_class=SingleFileSnapshotExtension)

    def test_ordinary(snapshot):
        assert 1 == snapshot
"""


def snapshots(project):
    files = (project.folder / "__snapshots__").rglob("*")
    return {file.name: file.read_bytes() for file in files if file.is_file()}


def test_syrupy_writes_checks_and_keeps_snapshots(project):
    def run(*options, **keywords):
        return project.run(*TWO, "-p", "syrupy", *options, **keywords)

    project.write(test_it=SNAPSHOTS)
    assert "6 snapshots generated" in run("--snapshot-update").output
    written = snapshots(project)
    assert b"# name: test_ranks[rank 1]\n  1\n" in written["test_it.ambr"]
    assert written["test_ranks.3.raw"] == b"\xff"

    checked = run()
    assert (checked.status, "6 snapshots passed" in checked.output) == (0, True)
    assert run("--snapshot-update", env={"CRASH": "1"}).outcomes["test_ranks"] == "failed"
    assert snapshots(project) == written

    project.write(test_it=SNAPSHOTS.replace("world.size", "world.rank"))
    assert run().outcomes["test_ranks"] == "failed"
    message = run("--snapshot-update").cases["test_ranks"].message
    assert message == "ranks disagree on the snapshot test_ranks"
    assert snapshots(project) == written


def test_syrupy_keeps_the_snapshots_of_a_dead_rank_and_of_an_interrupted_test(project, two_ranks):
    project.write(
        test_it="""
            import os, pytest

            @pytest.mark.world(may_die=[1])
            def test_mortal(world, snapshot):
                assert 1 == snapshot(name=f"rank {world.rank}")
                if world.rank and os.environ.get("END"):
                    os._exit(0)

            def test_interrupted(world, snapshot):
                assert 2 == snapshot
                if os.environ.get("END"):
                    raise KeyboardInterrupt
        """
    )
    options = (*two_ranks, "-p", "syrupy", "--snapshot-update")
    assert "3 snapshots generated" in project.run(*options).output
    written = snapshots(project)
    assert project.run(*options, env={"END": "1"}).status == pytest.ExitCode.INTERRUPTED
    assert snapshots(project) == written


@pytest.mark.slow
@pytest.mark.parametrize("way", [("-p", "xdist", "-n2"), ("--dist-start-method=spawn",)], ids=str)
def test_syrupy_deletes_only_what_is_unused(project, way):
    project.write(test_it=SNAPSHOTS + "\n    def test_gone(world, snapshot): assert 7 == snapshot")
    assert project.run(*TWO, "-p", "syrupy", "--snapshot-update", *way).status == 0
    project.write(test_it=SNAPSHOTS)
    run = project.run(*TWO, "-p", "syrupy", "--snapshot-update", *way)
    assert "6 snapshots passed. 1 unused snapshot deleted." in run.output
    assert b"test_gone" not in snapshots(project)["test_it.ambr"]


def test_pytest_dependency_sees_every_verdict(project, two_ranks):
    project.write(
        test_it="""
            import pytest
            from pytest_dependency import depends

            def after(*names):
                return pytest.mark.dependency(depends=names)

            @after()
            def test_passed_on_ranks(world): pass

            @after()
            def test_passed_here(): pass

            @after()
            def test_failed_on_one_rank(world): assert world.rank == 0

            @after("test_passed_on_ranks")
            def test_failed_here(): assert False

            @after("test_passed_here", "test_passed_on_ranks")
            @pytest.mark.world(1)
            def test_failed_on_another_size(world): assert False

            def test_failed_asking_as_it_runs(world, request):
                depends(request, ["test_passed_here", "test_passed_on_ranks"])
                assert False

            @after("test_failed_on_one_rank")
            def test_skipped_here(): pass

            @after("test_failed_here")
            def test_skipped_on_ranks(world): pass

            def test_skipped_asking_as_it_runs(world, request):
                depends(request, ["test_failed_on_one_rank"])
        """
    )
    run = project.run(*two_ranks, "-p", "dependency")
    assert run.outcomes == {name: name.split("_")[1] for name in run.cases}
    assert len(run.cases) == 9


def test_pytest_depends_sees_every_verdict(project):
    project.write(
        test_it="""
            import os, pytest

            @pytest.mark.depends(on=["test_passed"])
            def test_failed_in_a_crash(world): world.rank and os.abort()

            def test_passed(world): pass

            @pytest.mark.depends(on=["test_passed"])
            def test_failed_here(): assert False

            @pytest.mark.depends(on=["test_failed_in_a_crash"])
            def test_skipped_here(): pass

            @pytest.mark.depends(on=["test_failed_here"])
            def test_skipped_on_ranks(world): pass
        """
    )
    run = project.run(*TWO, "-p", "depends")
    assert run.outcomes == {name: name.split("_")[1] for name in run.cases}
    assert len(run.cases) == 5


def test_any_plugin_can_be_named_as_a_bookkeeper(project):
    project.write(
        conftest="""
            import pytest

            failed = []

            def pytest_runtest_makereport(item, call):
                if call.excinfo:
                    failed.append(item.name)

            def pytest_runtest_setup(item):
                if failed:
                    pytest.xfail(f"{failed[0]} has failed")

            def pytest_runtest_teardown(item):
                if item.name == "test_leaky":
                    pytest.fail("a leak")
        """,
        test_it="""
            def test_first(world): pass
            def test_second(world): assert world.rank == 0
            def test_third(world): pass
            def test_fourth(): pass
        """,
    )
    run = project.run(*TWO, "--dist-bookkeeper=conftest")
    assert list(run.outcomes.values()) == ["passed", "failed", "xfailed", "xfailed"]
    assert run.cases["test_third"].message == "test_second has failed"
    project.write(test_it="def test_leaky(world): pass")
    assert "a leak" in project.run(*TWO, "--dist-bookkeeper=conftest").cases["test_leaky"].message
    mistyped = project.run(*TWO, "--dist-bookkeeper=confest")
    assert mistyped.status == pytest.ExitCode.USAGE_ERROR
    assert "--dist-bookkeeper=confest: no plugin of that name" in mistyped.output


@pytest.mark.parametrize("way", [*COSTLY_START_METHODS, pytest.param("sim", marks=needs_sim)])
def test_allure_has_one_true_result_for_each_test(project, way):
    project.write(
        test_it="""
            import os, allure, pytest, torch.distributed as dist

            @pytest.fixture
            def model():
                allure.attach("weights", name="from a fixture")

            @allure.feature("sharding")
            def test_passed(world, model):
                allure.dynamic.story("dynamic")
                with allure.step("train"):
                    allure.attach(f"loss of {world.rank}", name="loss")

            def test_failed_on_rank_one(world):
                assert world.rank == 0

            def test_failed_deadlock(world):
                if world.rank:
                    dist.barrier()

            def test_skipped(world):
                pytest.skip("why")
        """
    )
    options = "-p", "allure_pytest", "--alluredir=out", "--clean-alluredir"
    choice = "--dist-device=sim" if way == "sim" else f"--dist-start-method={way}"
    project.run(*TWO, *options, choice)

    def read(pattern):
        return [json.loads(file.read_text()) for file in project.folder.glob(f"out/*-{pattern}")]

    results = {result["name"]: result for result in read("result.json")}
    assert len(read("result.json")) == 4
    assert all(result["status"] == name.split("_")[1] for name, result in results.items())
    assert "deadlock" in results["test_failed_deadlock"]["statusDetails"]["message"]
    passed = results["test_passed"]
    labels = [label["value"] for label in passed["labels"]]
    assert (labels.count("sharding"), labels.count("dynamic")) == (1, 1)
    assert [step["name"] for step in passed["steps"]] == ["rank 0", "rank 1"]
    attached = passed["steps"][1]["steps"][0]["attachments"][0]["source"]
    assert (project.folder / "out" / attached).read_text() == "loss of 1"
    fixtures = [c for c in read("container.json") if c["befores"][0]["name"] == "model"]
    assert [container["children"] for container in fixtures] == [[passed["uuid"]]] * 2


def test_pytest_benchmark_is_refused_unless_it_is_disabled(project, two_ranks):
    project.write(
        test_it="""
            import pytest, torch.distributed as dist

            def test_ranks(world, benchmark):
                benchmark(dist.barrier)

            def test_asks_as_it_runs(world, request):
                request.getfixturevalue("benchmark")(dist.barrier)

            def test_ordinary(benchmark):
                benchmark.pedantic(int, rounds=2)

            def test_deadlock(world):
                if world.rank:
                    dist.barrier()

            class TestWrapped:
                @pytest.fixture
                def benchmark(self, benchmark): return benchmark

                def test_wrapped(self, world, benchmark): benchmark(dist.barrier)
        """
    )
    run = project.run(*two_ranks, "-p", "benchmark")
    assert list(run.outcomes.values()) == ["error", "failed", "passed", "failed", "error"]
    assert run.cases["test_ranks"].text.strip().startswith("pytest-benchmark cannot time")
    assert "pytest-benchmark cannot time" in run.cases["test_asks_as_it_runs"].message
    assert "benchmark: 1 tests" in run.output
    untimed = project.run(
        *two_ranks, "-p", "benchmark", "--benchmark-disable", "-k", "ranks or asks"
    )
    assert untimed.outcomes == {"test_ranks": "passed", "test_asks_as_it_runs": "passed"}
