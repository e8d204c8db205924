"""mosaicml/composer#686

Rank 0 puts a checkpoint's common files in a temporary folder, and removes that folder once it has
loaded them itself, when other ranks may still need them. The fix is a barrier before the removal.
"""

import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def restore(model, source, scratch, wait_for_readers):
    first = dist.get_rank() == 0
    with tempfile.TemporaryDirectory(dir=scratch) if first else nullcontext() as folder:
        names = [folder]
        dist.broadcast_object_list(names, src=0)
        path = Path(names[0]) / "weights.pt"
        if first:
            shutil.copyfile(source, path)
        dist.barrier()
        model.load_state_dict(torch.load(path, map_location="cpu"))
        if wait_for_readers:
            dist.barrier()


def check(world, folder, wait_for_readers):
    torch.manual_seed(0)
    saved, model = nn.Linear(16, 16), nn.Linear(16, 16).cuda()
    if world.rank == 0:
        torch.save(saved.state_dict(), folder / "remote.pt")
    restore(model, folder / "remote.pt", folder, wait_for_readers)
    torch.testing.assert_close(model.weight.cpu(), saved.weight)


def test_faulty(world, dist_tmp_path):
    check(world, dist_tmp_path, wait_for_readers=False)


def test_fixed(world, dist_tmp_path):
    check(world, dist_tmp_path, wait_for_readers=True)
