"""Everyday pytest, on ranks. Each test here passes unless its name says otherwise."""

import logging
import os
import threading
import unittest
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

HERE = Path(__file__).parent


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def note(event):
    with (HERE / f"events-{os.environ.get('RANK', 'controller')}").open("a") as file:
        print(event, file=file)


@pytest.fixture(scope="session")
def session_scoped(world):
    note("session up")
    yield world.rank
    dist.barrier()
    note("session down")


@pytest.fixture(scope="class")
def class_scoped():
    note("class up")
    yield
    note("class down")


@pytest.mark.world(1, 2)
def test_sizes(world, request):
    x = torch.ones(3, device=world.device)
    dist.all_reduce(x)
    assert x.tolist() == [world.size] * 3
    assert request.node.name == f"test_sizes[world{world.size}]"


@pytest.mark.world
def test_marker_alone():
    (HERE / f"ran-{dist.get_rank()}").touch()


def test_through_a_fixture(session_scoped):
    assert gathered(session_scoped) == [0, 1]


def test_ordinary():
    assert "RANK" not in os.environ
    assert not dist.is_initialized()


class TestMixedScope:
    def test_ordinary_first(self, class_scoped):
        note("first")

    def test_distributed_between(self, class_scoped, world):
        note("between")

    def test_ordinary_last(self, class_scoped):
        note("last")


def test_after_the_class(world):
    note("after")


def test_torchrun_variables(world):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    assert [int(os.environ[name]) for name in names] == [world.rank, world.local_rank, 2, 2]
    assert os.environ["MASTER_ADDR"] == "127.0.0.1"
    assert len(set(gathered(os.environ["MASTER_PORT"]))) == 1


@pytest.fixture
def lock():
    return threading.Lock()


@pytest.mark.parametrize("double", [lambda x: 2 * x], ids=["lambda"])
def test_unpicklable(world, lock, double):
    with lock:
        assert double(world.size) == 4


@pytest.mark.parametrize("value", {("a", "x"), ("b", "y"), ("c", "z")})
@pytest.mark.parametrize("word", {"left", "right"})
def test_sets(world, value, word):
    assert len(set(gathered((value, word)))) == 1


def test_capture_fixtures(world, capsys, caplog, monkeypatch):
    print(world.rank)
    logging.warning("from %d", world.rank)
    monkeypatch.setenv("PATCHED", str(world.rank))
    assert capsys.readouterr().out == f"{world.rank}\n"
    assert caplog.messages == [f"from {world.rank}"]
    assert gathered(os.environ["PATCHED"]) == ["0", "1"]


def test_capfd(world, capfd):
    os.write(1, b"%d" % world.rank)
    assert capfd.readouterr().out == str(world.rank)


def test_output(world, record_property):
    print(f"out of {world.rank}")
    os.write(2, b"err \xff <&>\n")
    logging.warning("log of %d", world.rank)
    warnings.warn("from every rank", UserWarning, stacklevel=1)
    record_property("answer", 42)


def test_folders(world, tmp_path, dist_tmp_path):
    assert len(set(gathered(tmp_path))) == 2
    assert not list(dist_tmp_path.iterdir())
    dist.barrier()
    if world.rank == 0:
        (dist_tmp_path / "saved").write_text("shared")
    dist.barrier()
    assert (dist_tmp_path / "saved").read_text() == "shared"


def test_folder_is_fresh(world, dist_tmp_path):
    assert not list(dist_tmp_path.iterdir())


def test_mesh(world):
    mesh = world.mesh(dp=1, tp=-1)
    assert (mesh.mesh_dim_names, mesh.shape) == (("dp", "tp"), (1, 2))
    assert world.mesh(dp=1, tp=2) is mesh


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests(world, subtests):
    for index in range(2):
        with subtests.test(index=index):
            assert gathered(index) == [index, index]


def test_skipped_by_all(world):
    pytest.skip("why")


def test_skipped_by_one(world):
    if world.rank == 1:
        pytest.skip("only here")


@pytest.mark.world(3)
def test_skipped_for_size():
    raise AssertionError


@pytest.mark.world(min_size=3)
def test_skipped_for_min_size():
    raise AssertionError


@pytest.mark.xfail(reason="perhaps")
def test_unexpected_pass(world):
    assert world.size == 2


@pytest.mark.world(2)
class TestUnittest(unittest.TestCase):
    def setUp(self):
        self.rank = dist.get_rank()

    def test_method(self):
        self.assertEqual(gathered(self.rank), [0, 1])

    def test_skipped_method(self):
        self.skipTest("from unittest")


class TestOwnWorld:
    @pytest.fixture
    def world(self):
        return "mine"

    def test_own_fixture_is_ordinary(self, world):
        assert not dist.is_initialized()


@pytest.mark.world(init_process_group=False)
def test_bare_initialisation(world):
    if world.rank == 0:
        dist.init_process_group(rank=0, world_size=1)
        dist.destroy_process_group()
    for _ in range(2):
        assert not dist.is_initialized()
        dist.init_process_group()
        assert gathered(dist.get_rank()) == [0, 1]
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "name", ["before", pytest.param("alone", marks=pytest.mark.world(isolate=True)), "after"]
)
def test_processes(world, name):
    (HERE / f"pid-{name}-{world.rank}").write_text(str(os.getpid()))
