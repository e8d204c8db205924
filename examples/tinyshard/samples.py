"""What the tests train. Every rank gets the same model and the same batch."""

import torch
from tinyshard import CUTS, MLP
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import Shard

from pytest_distparallel import World
from pytest_distparallel.parity import Shards


def make_model(world: World) -> MLP:
    torch.manual_seed(0)
    # A prime number of hidden units, so that the shards are uneven.
    return MLP(width=6, hidden=23).to(world.device)


def make_batch(world: World, rows: int = 5) -> Tensor:
    return torch.randn(rows, 6, generator=torch.Generator().manual_seed(1)).to(world.device)


def loss_fn(model: nn.Module, batch: Tensor) -> Tensor:
    return model(batch).square().mean()


def shards(group: ProcessGroup) -> Shards:
    """Tells a Reference how a ShardedMLP is cut."""
    return {name: (group, [Shard(dim)]) for name, dim in CUTS.items()}
