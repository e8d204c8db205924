"""Names for lanes: the sequences within which the calls of different ranks pair up."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_distparallel.compat.originals import zlib

ANY_SOURCE = -1
# For waits that pair with no call of another rank's.
STORE = "store"
FUTURE = "future"


def group_lane(name: str, members: Sequence[int]) -> str:
    # Disjoint groups can have one name.
    return f"{name}:{zlib.crc32(str(list(members)).encode()):x}"


def transfer_lane(group: str, tag: int, source: int, destination: int) -> str:
    return f"{group}/{tag}/{destination}<{source}"


def roster_lane(world: int, name: str) -> str:
    """For the members that each rank gives a new group. Names begin again in each default group."""
    return f"members of {world}.{name}"


def is_roster(lane: str) -> bool:
    return lane.startswith("members of ")


def is_creation(lane: str) -> bool:
    return lane.startswith("new ")


def is_transfer(lane: str) -> bool:
    return "<" in lane


def group_of(lane: str) -> str:
    return lane.partition("/")[0]


def with_source(lane: str, source: int) -> str:
    """The lane to the same destination, with the same group and tag, from another source."""
    return f"{lane.rpartition('<')[0]}<{source}"
