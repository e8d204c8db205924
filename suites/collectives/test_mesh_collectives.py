"""DTensor reaches a backend through other entry points than torch.distributed's own calls."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from pytest_distparallel.suites.collectives.sweep import check_equal

MOVES = {
    "all_gather": (Shard(0), Replicate()),
    "all_reduce": (Partial(), Replicate()),
    "reduce_scatter": (Partial(), Shard(0)),
    "all_to_all": (Shard(0), Shard(1)),
}


@pytest.mark.parametrize("collective", MOVES)
def test_redistribute(world, collective):
    source, target = MOVES[collective]
    base = torch.arange(6.0 * world.size**2, device=world.device).view(2 * world.size, -1)
    whole = base * sum(range(1, world.size + 1))

    def local(placement):
        if placement.is_shard():
            return whole.chunk(world.size, placement.dim)[world.rank].contiguous()
        return base * (world.rank + 1) if placement.is_partial() else whole

    tensor = DTensor.from_local(local(source), world.mesh(tp=-1), [source])
    check_equal(
        tensor.redistribute(placements=[target]).to_local().tolist(), local(target).tolist()
    )
