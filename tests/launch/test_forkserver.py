"""Under forkserver each place in a world collects once, and its later ranks are forks."""

import re
import sys

import pytest

TWO = ("--dist-device=cpu", "--dist-world-size=2")
HEADER = """
    import os, pathlib, signal, sys, tempfile, threading
    import psutil, pytest, torch, torch.distributed as dist

    NAMES = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    AT_IMPORT = {name: os.environ.get(name) for name in NAMES}

    def note(file):
        with open(file, "a") as lines:
            print(f"{AT_IMPORT['RANK']}/{AT_IMPORT['WORLD_SIZE']}", file=lines)

    note("imports")
"""
TESTS = """
    from library import FOLDER
    marks = []

    @pytest.fixture(autouse=True)
    def like_a_fresh_interpreter(world):
        assert AT_IMPORT == {name: os.environ[name] for name in NAMES}
        assert (AT_IMPORT["RANK"], AT_IMPORT["WORLD_SIZE"]) == (str(world.rank), str(world.size))
        assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
        assert os.path.isdir(FOLDER.name) and not psutil.Process().children()

    def test_fails(world):
        marks.append("left behind")
        assert world.rank == 0

    def test_crashes(world):
        assert not marks
        if world.rank == 1:
            os.abort()
        dist.barrier()

    def test_kept_before(world):
        marks.append("kept")

    @pytest.mark.world(init_process_group=False)
    @pytest.mark.parametrize("turn", range(2))
    def test_own_group_beside_the_kept_ranks(world, turn):
        assert not marks
        address = "tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**AT_IMPORT)
        dist.init_process_group("gloo", address, rank=world.rank, world_size=world.size)
        dist.barrier()

    def test_kept_after(world):
        assert marks == ["kept"]

    def test_only_the_last_rank_uses_the_port(world):
        if world.rank == 1:
            dist.TCPStore(AT_IMPORT["MASTER_ADDR"], int(AT_IMPORT["MASTER_PORT"])).set("a", "b")

    @pytest.mark.world(1, isolate=True)
    @pytest.mark.parametrize("turn", range(3))
    def test_late_import_at_another_size(world, turn):
        assert ("sympy" in sys.modules) == (turn > 0)
        import sympy
"""


def lines(project, name):
    return sorted((project.folder / name).read_text().split())


@pytest.fixture(scope="module")
def run(module_project):
    module_project.write(test_it=HEADER + TESTS)
    (installed := module_project.folder / "site-packages").mkdir()
    (installed / "library.py").write_text(
        'import tempfile\nFOLDER = tempfile.TemporaryDirectory(dir=".", prefix="made-at-import")'
    )
    return module_project.run(*TWO, "-o", "pythonpath=site-packages", new_interpreter=True)


def test_auto_says_why_it_chose_forkserver(run):
    assert "start method forkserver" in run.output
    assert re.search(r"ranks come from fork servers because test_it.py:\d reads RANK", run.output)


def test_ranks_are_like_fresh_interpreters(run):
    failed = {name for name, outcome in run.outcomes.items() if outcome != "passed"}
    assert failed == {"test_fails", "test_crashes"} and len(run.outcomes) == 10
    assert "rank 1: AssertionError: assert 1 == 0" in run.cases["test_fails"].message
    assert "rank 1 died: SIGABRT" in run.cases["test_crashes"].text


def test_each_place_imports_once_and_clears_up_once(run, module_project):
    once = ["0/1", "0/2", "1/2", "None/None"]
    assert lines(module_project, "imports") == once
    assert not list(module_project.folder.glob("made-at-import*"))


ISOLATED_TWICE = """
    @pytest.mark.world(isolate=True)
    @pytest.mark.parametrize("turn", range(2))
    def test_it(world, turn):
        dist.barrier()
"""


def test_a_rank_whose_own_collection_no_fork_survives_is_spawned(project):
    hazard = """
    if AT_IMPORT["RANK"] == "1":
        threading.Thread(target=signal.pause, name="loader", daemon=True).start()
    """
    check = "        assert threading.active_count() == 1 + world.rank\n"
    project.write(test_it=HEADER + hazard + ISOLATED_TWICE + check)
    run = project.run(*TWO)
    assert list(run.outcomes.values()) == ["passed"] * 2
    assert lines(project, "imports") == ["0/2", "1/2", "1/2", "None/None"]
    notice = "rank 1 will be spawned each time, not forked: collection started a thread (loader)"
    assert run.output.count(notice) == 1


def test_a_server_that_was_killed_is_replaced(project):
    kill = """
        if turn == 0:
            (server,) = set(psutil.Process().parent().children()) - {psutil.Process()}
            server.kill()
    """
    # With this hook, the second rank is not forked while the first one runs.
    project.write(conftest="def pytest_distparallel_rank_setup(): pass")
    project.write(test_it=HEADER + ISOLATED_TWICE + kill)
    run = project.run("--dist-device=cpu", "--dist-world-size=1")
    assert list(run.outcomes.values()) == ["passed"] * 2
    assert lines(project, "imports") == ["0/1", "0/1", "None/None"]


def test_torchruns_processes_serve_as_the_fork_servers(project):
    check = "        assert AT_IMPORT['RANK'] == str(world.rank)\n"
    header = HEADER.replace(', "MASTER_ADDR", "MASTER_PORT"', "")
    other_size = """
    @pytest.mark.world(1)
    def test_alone(world):
        assert AT_IMPORT["WORLD_SIZE"] == "1"
    """
    project.write(test_it=header + ISOLATED_TWICE + check + other_size)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = project.run("--dist-device=cpu", launcher=launcher)
    assert list(run.outcomes.values()) == ["passed"] * 3
    assert lines(project, "imports") == ["0/1", "0/2", "1/2"]
