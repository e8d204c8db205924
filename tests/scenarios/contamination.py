"""One test of each pair leaves something behind, and the next must not see it."""

import os
import random
import threading
import time
from datetime import timedelta

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def switches():
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("medium")
    torch.set_num_threads(3)
    torch.set_printoptions(precision=1)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(dist.get_rank() + 1)
    random.seed()
    numpy.random.seed()
    os.environ["LEFT_OVER"] = "1"
    del os.environ["LOCAL_RANK"]
    os.chdir("/")


def a_thread():
    threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()


def a_mode():
    a_mode.kept = torch.autocast("cpu").__enter__()


def a_group_number():
    dist.new_group([0])


def a_timeout():
    if hasattr(dist.group.WORLD, "set_timeout"):
        dist.group.WORLD.set_timeout(timedelta(milliseconds=1))
    else:  # torch 2.8
        dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=1))


def a_mesh():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))
    assert (distribute_tensor(torch.ones(2), mesh["b"], [Shard(0)]) + 1).full_tensor()[0] == 2
    dist.destroy_process_group(mesh.get_group("a"))


def observe():
    time.sleep(0.02 * dist.get_rank())
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("b",))
    result = distribute_tensor(torch.ones(2), mesh, [Shard(0)]) + 1
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group([0, 1], use_local_synchronization=True))
    return repr(
        [
            (torch.rand(2), random.random(), numpy.random.rand()),
            torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_float32_matmul_precision(),
            torch.get_num_threads(),
            torch.backends.cudnn.benchmark,
            ("LEFT_OVER" in os.environ, "LOCAL_RANK" in os.environ, os.getcwd()),
            threading.active_count(),
            (result.device_mesh is mesh, result.full_tensor(), total),
        ]
    )


SPOILERS = [int, switches, a_mesh, a_thread, a_mode, a_group_number, a_timeout]
SPOILERS.append(dist.destroy_process_group)


@pytest.mark.parametrize("step", ["spoils", "checks"])
@pytest.mark.parametrize("spoil", SPOILERS)
def test_pair(world, spoil, step, request):
    if step == "spoils":
        spoil()
        return
    seen, first = observe(), request.config.rootpath / f"first-{world.rank}"
    if spoil is int:
        first.write_text(seen)
    assert seen == first.read_text()


@pytest.mark.parametrize("turn", range(2))
def test_equal_meshes_that_make_no_group(world, turn):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("equal",))
    assert (distribute_tensor(torch.ones(2), mesh, [Shard(0)]) + 1).device_mesh is mesh


@pytest.mark.parametrize("token", [0, 3, 1])
def test_unreduced_embedding(world, token):
    mesh = world.mesh(tp=-1)
    weight = distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)])
    rows = torch.nn.functional.embedding(distribute_tensor(torch.tensor([token]), mesh), weight)
    assert rows.placements[0].is_partial()


class TestWiderFixture:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def doubles(cls):
        torch.set_default_dtype(torch.float64)

    @pytest.mark.parametrize("turn", range(2))
    def test_keeps_its_switch(self, world, turn):
        assert torch.get_default_dtype() == torch.float64
        torch.set_default_dtype(torch.float16)


def test_until_its_scope_ends(world):
    assert torch.get_default_dtype() == torch.float32
