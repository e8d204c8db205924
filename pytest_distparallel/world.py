"""What a test sees of the ranks it runs on."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pytest_distparallel.outcomes import unsupported

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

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
    device: torch.device
    backend: str
    capabilities: frozenset[str] = field(default=frozenset(), repr=False)
    _meshes: dict[object, DeviceMesh] = field(default_factory=dict, repr=False, compare=False)

    def mesh(self, **sizes: int) -> DeviceMesh:
        """A mesh with one named dimension per keyword, in order. One size may be -1.

        Collective the first time a shape is asked for; later calls return the same mesh.
        """
        __tracebackhide__ = True
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        shape, names = _mesh_shape(sizes, self.size), tuple(sizes)
        if not dist.is_initialized():
            raise RuntimeError(
                "world.mesh() needs the default group: call dist.init_process_group() first"
            )
        # A test that owns the default group may replace it, which ends the meshes made on it.
        key = (dist.group.WORLD, names, shape)
        if key not in self._meshes:
            self._meshes[key] = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        return self._meshes[key]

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
