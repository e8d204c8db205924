"""What one test can leave to the next only on an accelerator. For four ranks."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

seen = {}


@pytest.fixture(scope="module", autouse=True)
def wider_fixture():
    """Ranks that are replaced have to tear this down first."""
    yield


@pytest.fixture(autouse=True)
def working_group(world):
    x = torch.ones(1, device=world.device)
    dist.all_reduce(x)
    assert x.item() == world.size


@pytest.mark.parametrize("turn", range(2))
def test_backward_gets_the_tests_own_mesh(world, turn):
    mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("a", "b"))
    x = distribute_tensor(torch.ones(4, 4, device=world.device), mesh, [Shard(0), Shard(1)])
    found = []
    x.requires_grad_().register_hook(
        lambda grad: found.append((grad.device_mesh.get_group("b"), threading.current_thread()))
    )
    x.sin().sum().backward()
    assert found[0][0] is mesh.get_group("b")
    assert found[0][1] is not threading.main_thread()


def test_changes_the_stream_and_the_device(world):
    seen.update(pid=os.getpid(), stream=torch.accelerator.current_stream())
    seen["numbers"] = torch.rand(3, device=world.device).tolist()
    torch.accelerator.set_stream(torch.Stream(world.device))
    torch.accelerator.set_device_index(torch.accelerator.device_count() - 1)


def test_has_them_back_on_the_same_ranks(world):
    assert torch.ones(1, device=world.device.type).device == world.device
    assert (seen["pid"], seen["stream"]) == (os.getpid(), torch.accelerator.current_stream())
    assert torch.rand(3, device=world.device).tolist() == seen["numbers"]


def test_harmless_refusal(world):
    with pytest.raises(ValueError, match="BAND"):
        dist.all_reduce(torch.ones(1, device=world.device).long(), dist.ReduceOp.BAND)


def test_still_has_the_same_ranks(world):
    assert seen["pid"] == os.getpid()


def test_refusal_that_leaves_a_group_open(world):
    with pytest.raises((TypeError, RuntimeError), match="data type"):
        dist.send(torch.ones(1, dtype=torch.int16, device=world.device), world.rank ^ 1)


def test_refusal_that_leaves_a_subgroups_batch_open(world):
    # Ranks whose backend is still usable are kept.
    assert bool(seen) == bool(os.environ["CLOSES_BATCHES"])
    seen["pid"], group = os.getpid(), dist.new_group()
    column = torch.ones(2, 2, device=world.device)[:, 0]
    with pytest.raises(ValueError, match=r"dense|contiguous"):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, column, world.rank ^ 1, group)])


@pytest.mark.xfail(raises=RuntimeError, strict=True)
def test_expected_device_assert(world):
    torch.ones(2, device=world.device)[torch.tensor([5], device=world.device)].cpu()


def test_has_new_ranks(world):
    assert not seen


def test_new_groups_outlast_a_debugger(world):
    for group in (dist.new_group(), world.mesh(dp=2, tp=2).get_group("tp")):
        assert group._get_backend(world.device).options._timeout.total_seconds() >= 24 * 3600
