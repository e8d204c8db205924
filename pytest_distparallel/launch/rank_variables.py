"""torchrun's variables: those that we set for a rank, and those that it set for us."""

from __future__ import annotations

import os
from typing import NamedTuple


def for_rank(
    rank: int, size: int, local_rank: int, local_size: int, machine: int
) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_size),
        "GROUP_RANK": str(machine),
    }


PLACE = frozenset(for_rank(0, 1, 0, 1, 0))


class Torchrun(NamedTuple):
    """This process's place among those that torchrun started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    machine: int
    address: str

    @classmethod
    def detect(cls) -> Torchrun | None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
        try:
            rank, size, local_rank, local_size, machine = (int(os.environ[name]) for name in names)
            return cls(rank, size, local_rank, local_size, machine, os.environ["MASTER_ADDR"])
        except (KeyError, ValueError):
            return None
