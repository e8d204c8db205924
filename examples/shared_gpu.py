"""Lets DTensor run on gloo ranks that share one GPU.

    PYTHONPATH=examples pytest --dist-device=cuda --dist-backend=gloo --dist-world-size=4 \\
        --dist-import=shared_gpu

DTensor gathers through gloo's coalesced all-gather, which takes device memory for host memory and
crashes (pytorch#152645). This sends it through the plain all-gather instead.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group


def _all_gather(shard: torch.Tensor, group_size: int, group: object) -> torch.Tensor:
    if isinstance(group, str):
        group = _resolve_process_group(group)  # type: ignore[arg-type]
    shards = [
        torch.empty_like(shard, memory_format=torch.contiguous_format) for _ in range(group_size)
    ]
    dist.all_gather(shards, shard.contiguous(), group=group)
    return torch.cat(shards) if shard.dim() else torch.stack(shards)


# The kernel stays registered for as long as this object lives.
_library = torch.library.Library("_c10d_functional", "IMPL")
_library.impl("all_gather_into_tensor", _all_gather, "CUDA")
