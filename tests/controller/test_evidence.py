"""What a rank did counts against its test, however it ended and wherever its files are."""

from pathlib import Path

import torch

OPTIONS = "--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.1"
FORMAT = """
    import os, signal, unittest, pytest, torch, torch.distributed as dist

    def misread():
        if dist.get_rank():
            dist.recv(torch.ones(4, dtype=torch.float16), 0)
        else:
            dist.send(torch.ones(4, dtype=torch.bfloat16), 1)
"""


def test_in_a_long_test_with_a_rank_that_is_killed(project):
    project.write(
        test_it=FORMAT
        + """
    @pytest.mark.world(2, may_die=[1])
    def test_it(world):
        x = torch.ones(1)
        dist.all_reduce(x, dist.ReduceOp.MAX if world.rank else dist.ReduceOp.MIN)
        for _ in range(21_000):
            dist.recv(x, 0) if world.rank else dist.send(x, 1)
        misread()
        world.rank and os.kill(os.getpid(), signal.SIGKILL)
    """
    )
    text = project.run(*OPTIONS).cases["test_it"].text
    assert "recv #21001 from rank 0" in text
    assert "ranks disagree on collective #1" in text


def test_only_an_xfail_that_names_nothing_excuses_a_breach(project):
    project.write(
        test_it=FORMAT
        + """
    pytestmark = pytest.mark.world(2)

    @pytest.mark.xfail(raises=KeyError)
    def test_failed_named(): misread(), {}[0]

    def test_failed_called_on_one_rank(world): misread(), world.rank and pytest.xfail()

    def test_xfailed_called_on_both(): misread(), pytest.xfail()

    @pytest.mark.xfail(raises=KeyError)
    def test_xfailed_with_a_teardown_out_of_step(world, request):
        op, x = dist.ReduceOp.MAX, torch.ones(1)
        world.rank and request.addfinalizer(lambda: dist.all_reduce(x))
        world.rank and {}[0]
        dist.all_reduce(x, op)

    @pytest.mark.world(2, may_die=[1])
    def test_skipped_by_a_rank_that_dies(world, request):
        world.rank and (request.addfinalizer(lambda: os._exit(1)), pytest.skip())

    class TestIt(unittest.TestCase):
        @unittest.expectedFailure
        def test_xfailed_on_one_rank(self): assert dist.get_rank()

        @unittest.expectedFailure
        def test_failed_on_no_rank(self): pass
    """
    )
    run = project.run(*OPTIONS)
    assert run.outcomes == {name: name.split("_")[1] for name in run.cases}
    assert len(run.cases) == 7


def test_of_adopted_workers(project):
    project.write(
        test_it=FORMAT
        + """
    def worker(rank, store, ending):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        if ending == "unmatched":
            kept = rank or dist.isend(torch.ones(1), 1)
        elif ending != "right":
            misread()
        if ending == "spare":
            worker.kept = rank or dist.irecv(torch.ones(1), 1)
        dist.barrier()
        assert ending != "expected"
        ending == "spare" or os._exit(0)

    @pytest.mark.parametrize("ending", ["right", "exit", "spare", "unmatched", "expected"])
    def test_it(tmp_path, ending):
        try:
            torch.multiprocessing.spawn(worker, (tmp_path / "store", ending), nprocs=2)
        except torch.multiprocessing.ProcessRaisedException:
            pass
    """
    )
    run = project.run("--dist-device=cpu", "--dist-adopt")
    assert list(run.outcomes.values()) == ["passed", *["failed"] * 4]
    assert "[unmatched-call]" in run.cases["test_it[unmatched]"].text
    assert "[number-format]" in run.cases["test_it[expected]"].text


def test_in_any_folder_and_with_torch_outside_site_packages(project):
    (checkout := project.folder / "checkout").mkdir()
    for entry in Path(torch.__file__).parents[1].glob("torch*"):
        (checkout / entry.name).symlink_to(entry)
    folder = Path("pytest/pluggy/site-packages/torch/distributed")
    (project.folder / folder).mkdir(parents=True)
    (project.folder / folder / "check_it.py").write_text(
        "import torch, torch.distributed as dist\n"
        "DDP = torch.nn.parallel.DistributedDataParallel\n"
        "def test_read(world):\n"
        "    assert 'checkout' in torch.__file__\n"
        "    work = dist.all_reduce(x := torch.ones(1), async_op=True)\n"
        "    x.sum(), work.wait()\n"
        "def test_hang(world):\n"
        "    loss = (model := DDP(torch.nn.Linear(1, 1)))(torch.ones(1))\n"
        "    world.rank or loss.backward()\n"
    )
    run = project.run(*OPTIONS, str(folder / "check_it.py"), env={"PYTHONPATH": str(checkout)})
    assert "check_it.py:6" in run.cases["test_read"].text
    assert run.cases["test_hang"].text.startswith("deadlock")
    assert "check_it.py:9" in run.cases["test_hang"].text


def test_a_rerun_goes_by_the_cause(project):
    project.write(
        test_it=FORMAT
        + """
    pytestmark = pytest.mark.flaky(reruns=1, only_rerun="Connection|SIGTERM")

    @pytest.fixture
    def is_first(request, world):
        name = f"{request.node.name}{world.rank}"
        return not os.path.exists(name) and not open(name, "w").close()

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["other", "named"])
    def test_death(world, is_first, number):
        is_first and world.rank and os.kill(os.getpid(), number)
        dist.all_reduce(torch.ones(1))

    def test_two_causes(world, is_first):
        dist.barrier()
        if is_first:
            raise ConnectionError if world.rank else ValueError
    """
    )
    run = project.run(*OPTIONS, "-p", "rerunfailures")
    assert "2 failed, 1 passed, 1 rerun" in run.output
    assert "FAILED test_it.py::test_death[other]" in run.output


def test_every_variation_counts(project):
    project.write(
        test_it="""
            import os, warnings, pytest

            @pytest.fixture
            def is_first(request, world):
                name = f"{request.node.name}{world.rank}"
                return not os.path.exists(name) and not open(name, "w").close()

            @pytest.fixture
            def skips_once(is_first):
                is_first and pytest.skip()

            def test_warns(is_first): is_first and warnings.warn("only at first")

            def test_fails_later(skips_once): assert False
        """
    )
    run = project.run(*OPTIONS, "--dist-vary=2", "--dist-trace=traces")
    assert list(run.outcomes.values()) == ["passed", "failed"]
    assert "only at first" in run.output
    (trace,) = project.folder.glob("traces/*fails_later*")
    assert f"The trace of this test is in {trace}" in run.cases["test_fails_later"].text
