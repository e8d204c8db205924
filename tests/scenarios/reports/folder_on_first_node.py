"""pytorch/pytorch#92553

Only rank 0 makes the checkpoint's folder, so the ranks of other nodes, with disks of their own,
have nowhere to write their shards. The fix makes the folder on every rank.
"""

import pytest
import torch
import torch.distributed as dist


def save_shard(shard, folder, every_rank):
    if every_rank or dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    path = folder / f"shard_{dist.get_rank()}.pt"
    with path.open("wb") as file:
        torch.save(shard.cpu(), file)
    dist.barrier()
    return path


def check(disk, every_rank):
    shard = torch.randn(4, 8).cuda()
    path = save_shard(shard, disk / "step_100", every_rank)
    torch.testing.assert_close(torch.load(path), shard.cpu())


@pytest.mark.world(2, nodes=2)
def test_faulty(world, dist_node_tmp_path):
    check(dist_node_tmp_path, every_rank=False)


@pytest.mark.world(2, nodes=2)
def test_fixed(world, dist_node_tmp_path):
    check(dist_node_tmp_path, every_rank=True)
