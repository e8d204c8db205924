"""For --dist-world-size=4 --dist-nodes=2. A test named faulty would pass on one node."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_place(world):
    node, local_rank = divmod(world.rank, 2)
    expected = {"RANK": world.rank, "ROLE_RANK": world.rank, "ROLE_NAME": "default"}
    expected |= {"WORLD_SIZE": 4, "ROLE_WORLD_SIZE": 4, "GROUP_WORLD_SIZE": 2}
    expected |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": node}
    assert {name: os.environ[name] for name in expected} == {n: str(v) for n, v in expected.items()}
    assert (world.node, world.local_rank) == (node, local_rank)
    if world.device.type != "cpu":
        assert torch.accelerator.device_count() == 2
        assert world.device.index == torch.accelerator.current_device_index() == local_rank


def test_children_are_on_the_same_node(world):
    command = [sys.executable, "-S", "-c", "import os; print(os.environ['GROUP_RANK'])"]
    assert int(subprocess.check_output(command)) == world.node


def test_meshes_and_subworlds(world):
    mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("across", "within"))
    x = torch.tensor([float(world.node)], device=world.device)
    dist.all_reduce(x, group=mesh.get_group("within"))
    assert x.item() == 2 * world.node
    if small := world.subworld(3):
        assert (small.node, small.local_rank) == (world.node, world.local_rank)


@pytest.mark.parametrize("turn", range(2))
def test_folders(world, dist_node_tmp_path, dist_tmp_path, turn):
    for folder in (dist_node_tmp_path, dist_tmp_path):
        (folder / str(world.rank)).touch(exist_ok=False)
    gathered(None)
    assert sorted(int(file.name) // 2 for file in dist_node_tmp_path.iterdir()) == [world.node] * 2
    assert len(list(dist_tmp_path.iterdir())) == 4


def test_fsdp1_finds_the_nodes(world):
    if world.device.type == "cpu":
        pytest.skip("FSDP1 needs an accelerator")
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = FullyShardedDataParallel(
        torch.nn.Linear(4, 4),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
        device_id=world.device,
    )
    with world.record() as calls:
        model(torch.ones(1, 4, device=world.device)).sum().backward()
    groups = {call.op: list(call.ranks) for call in calls}
    assert groups["reduce_scatter"] == [2 * world.node, 2 * world.node + 1]
    assert groups["all_reduce"] == [world.local_rank, world.local_rank + 2]


def test_faulty_folder(world, dist_node_tmp_path):
    if world.rank == 0:
        (dist_node_tmp_path / "step").mkdir()
    gathered(None)
    (dist_node_tmp_path / "step" / str(world.rank)).touch()


def test_faulty_device(world):
    if world.device.type == "cpu":
        pytest.skip("needs an accelerator")
    torch.accelerator.set_device_index(world.rank)


@pytest.mark.world(2, init_process_group=False)
def test_own_group(world):
    dist.init_process_group(world.backend)
    assert gathered((world.node, world.local_rank)) == [(0, 0), (1, 0)]
    dist.destroy_process_group()


@pytest.mark.world(2, nodes=1)
def test_the_marker_wins(world):
    assert (world.node, world.local_rank) == (0, world.rank)
    assert world.device.index in (None, world.rank)
    assert world.rank == 0, "on one node"


@pytest.mark.world(3)
def test_odd_size():
    pass


def test_ordinary(dist_node_tmp_path):
    assert not list(dist_node_tmp_path.iterdir())
