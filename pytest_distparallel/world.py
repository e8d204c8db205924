"""What a test sees of the ranks it runs on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pytest_distparallel.outcomes import unsupported
from pytest_distparallel.tools.record import RecordedCalls, recording

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from pytest_distparallel.tools.subgroups import Rows

CAPABILITIES = {
    "bfloat16": "bfloat16 tensors",
    "float16": "float16 tensors",
    "float64": "float64 tensors",
    "flight_recorder": "a flight recorder",
    "memory_stats": "peak memory statistics",
    "pinned_memory": "pinned host memory",
    "point_to_point": "send and recv",
    "shard_all_to_all": "an all-to-all for DTensor's shard-to-shard moves",
    "sharded_rng": "DTensor's per-shard random numbers",
}


@dataclass(frozen=True)
class World:
    """This rank's place among the ranks that run a test."""

    rank: int
    size: int
    local_rank: int
    node: int = field(default=0, kw_only=True)
    device: torch.device
    backend: str
    capabilities: frozenset[str] = field(default=frozenset(), repr=False)
    # Only a subworld has these.
    _groups: Mapping[Rows, ProcessGroup] | None = field(default=None, repr=False, compare=False)
    # A test that owns the default group may replace it, so that group is part of each key.
    _meshes: dict[object, DeviceMesh] = field(default_factory=dict, repr=False, compare=False)
    _subworlds: dict[object, World] = field(default_factory=dict, repr=False, compare=False)

    @property
    def group(self) -> ProcessGroup:
        """The process group of these ranks: the default group, unless this is a subworld."""
        __tracebackhide__ = True
        return self._group_for("group")

    def mesh(self, **sizes: int) -> DeviceMesh:
        """A mesh with one named dimension per keyword, in order. One size may be -1.

        Collective the first time a shape is asked for; later calls return the same mesh.
        """
        __tracebackhide__ = True
        from torch.distributed.device_mesh import init_device_mesh

        from pytest_distparallel.tools.subgroups import mesh_of

        shape, names, kind = _mesh_shape(sizes, self.size), tuple(sizes), self.device.type
        key = (self._group_for("mesh()"), names, shape)
        if key not in self._meshes:
            self._meshes[key] = (
                mesh_of(self._groups, kind, shape, names)
                if self._groups
                else init_device_mesh(kind, shape, mesh_dim_names=names)
            )
        return self._meshes[key]

    def subworld(self, n: int) -> World | None:
        """Collective. The world of the first `n` ranks, and None on the others."""
        __tracebackhide__ = True
        from pytest_distparallel.tools.sharing import Peers
        from pytest_distparallel.tools.subgroups import make_groups

        group = self._group_for("subworld()")
        peers = Peers.over(group)
        peers.open(f"world.subworld({n!r})", lambda: self._check_subworld(n, peers.size))
        if n == self.size:
            return self
        if (group, n) not in self._subworlds:
            groups = self._groups or make_groups(n, self.size)
            self._subworlds[group, n] = replace(
                self, size=n, _groups=groups, _meshes={}, _subworlds={}
            )
        return self._subworlds[group, n] if self.rank < n else None

    def assert_same(self, value: object) -> None:
        """Collective. Raises WrongResult on every rank unless they all have exactly this value.

        Takes tensors, modules, optimizers, plain values and nests of them. Raises ValueError if
        there is nothing to compare, as when no two ranks hold the same shard.
        """
        __tracebackhide__ = True
        from pytest_distparallel.tools.sameness import assert_same
        from pytest_distparallel.tools.sharing import Peers

        assert_same(Peers.over(self._group_for("assert_same()")), value)

    def record(self) -> AbstractContextManager[RecordedCalls]:
        """A list that gains each collective, send and receive that this rank makes in the block."""
        return recording()

    def supports(self, capability: str) -> bool:
        """Whether the device and backend have an optional feature."""
        __tracebackhide__ = True
        if capability not in CAPABILITIES and capability not in self.capabilities:
            raise ValueError(
                f"unknown capability {capability!r}: use one of {', '.join(CAPABILITIES)}"
            )
        return capability in self.capabilities

    def require(self, *capabilities: str) -> None:
        """Skip the test as unsupported unless every one of these features is present."""
        __tracebackhide__ = True
        for capability in capabilities:
            if not self.supports(capability):
                unsupported(
                    f"needs {CAPABILITIES[capability]}, "
                    f"which {self.device.type} with {self.backend} lacks"
                )

    def _group_for(self, member: str) -> ProcessGroup:
        __tracebackhide__ = True
        import torch.distributed as dist

        if dist.group.WORLD is None:
            raise RuntimeError(
                f"world.{member} needs the default group: call dist.init_process_group() first"
            )
        return self._groups[self.size, 1] if self._groups else dist.group.WORLD

    def _check_subworld(self, n: object, members: int) -> None:
        if members != self.size:
            raise ValueError(f"the default group has {members} of the world's {self.size} ranks")
        if type(n) is not int or not 1 <= n <= self.size:
            raise ValueError(f"give a number of ranks from 1 to {self.size}")
        if self._groups and self.size % n:
            raise ValueError(
                f"a subworld of {self.size} ranks can only be divided evenly: ask the whole world"
            )


def _mesh_shape(sizes: dict[str, int], world_size: int) -> tuple[int, ...]:
    __tracebackhide__ = True
    call = f"world.mesh({', '.join(f'{name}={size!r}' for name, size in sizes.items())})"
    given = list(sizes.values())
    if not given:
        raise ValueError(f"{call} has no dimension: name one, as in world.mesh(tp=-1)")
    if any(type(size) is not int or (size < 1 and size != -1) for size in given):
        raise ValueError(f"{call}: each size must be a positive integer, or -1 for the rest")
    if given.count(-1) > 1:
        raise ValueError(f"{call} is ambiguous: give -1 for one dimension at most")
    known = math.prod(size for size in given if size != -1)
    if -1 in given and world_size % known == 0:
        return tuple(world_size // known if size == -1 else size for size in given)
    if known != world_size:
        ranks = f"a multiple of {known}" if -1 in given else known
        raise ValueError(
            f"{call} needs {ranks} ranks but the world size is {world_size}: "
            f"change the sizes, or mark the test with @pytest.mark.world({known})"
        )
    return tuple(given)
