"""Private names of DTensor and its meshes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh

from pytest_distparallel.compat.originals import functools, sys
from pytest_distparallel.compat.torch_originals import torch


def watch_new_meshes(observer: Callable[[], None]) -> None:
    """Call a function before each mesh is made, unless that is a slice of another."""
    initialise = DeviceMesh.__init__

    @functools.wraps(initialise)
    def watched(mesh: DeviceMesh, /, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        if keywords.get("_init_backend", True):
            observer()
        initialise(mesh, *arguments, **keywords)

    DeviceMesh.__init__ = watched  # type: ignore[method-assign,assignment]


def is_loaded() -> bool:
    return "torch.distributed.tensor" in sys.modules


def sharding_caches() -> Iterator[Callable[[], None]]:
    """A function that clears each of DTensor's caches that is keyed by a mesh."""
    if not is_loaded():
        return
    from torch.distributed.tensor import DTensor, _redistribute

    propagator = DTensor._op_dispatcher.sharding_propagator
    yield propagator.propagate_op_sharding.cache.cache_clear
    yield _redistribute._gen_transform_infos.cache_clear
    # These two came after torch 2.8.
    if hasattr(torch._C, "_clear_DTensor_sharding_propagator_cache"):
        yield torch._C._clear_DTensor_sharding_propagator_cache
    if hasattr(_redistribute, "clear_redistribute_planner_cache"):
        yield _redistribute.clear_redistribute_planner_cache


class EmbeddingMasks:
    """DTensor's cached shardings hold a sharded embedding's mask until its output is reduced."""

    def __init__(self) -> None:
        self._used: dict[int, Any] | None = None
        # There, shardings with different masks are equal, so a cache gives one for the other.
        self._are_mixed_up = torch.__version__ < "2.11"
        self.any_left_over()

    def any_left_over(self) -> bool:
        """Whether the caches may hold a mask that was made since the last call."""
        if self._are_mixed_up:
            return True
        module: Any = sys.modules.get("torch.distributed.tensor._ops._mask_buffer")
        if module is None or self._used is None:
            if module is not None:
                self._watch(module.MaskBuffer)
            # Not watched so far.
            return True
        left_over = any(buffer.refcount for buffer in self._used.values())
        self._used.clear()
        return left_over

    def _watch(self, buffer_class: Any) -> None:
        self._used = used = {}
        materialize = buffer_class.materialize_mask

        def materialize_mask(buffer: Any, *arguments: Any, **keywords: Any) -> Any:
            if not is_compiling():
                used[id(buffer)] = buffer
            return materialize(buffer, *arguments, **keywords)

        buffer_class.materialize_mask = materialize_mask


def forget_sharded_rng() -> None:
    module: Any = sys.modules.get("torch.distributed.tensor._random")
    if module is not None:
        module._rng_tracker = None
