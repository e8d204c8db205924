"""What torch's bindings do with storages and tensors only under `#ifdef USE_CUDA` or `USE_XPU`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.sim.extension import extension

_STORAGE = Patch(
    Where.POSING,
    "`UntypedStorage.__new__` and `resize_`",
    "Loading, `deepcopy` and FSDP make and resize storages on the device",
)
_TENSORS = Patch(
    Where.POSING,
    "`torch.cuda.FloatTensor` and its kin, `set_default_tensor_type`, and `DataParallel`'s copies",
    "A CPU build refuses them, or lacks them",
)

_KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_Tensors = Sequence[torch.Tensor]


def supply(device_type: str) -> None:
    _supply_storage(device_type)
    if device_type == "cuda":
        _supply_tensor_types()
        for function in (_broadcast, _broadcast_coalesced, _scatter, _gather):
            _TENSORS.set(torch._C, function.__name__, function)


def _supply_storage(device_type: str) -> None:
    base: Any = torch._C.StorageBase

    def new(cls: type, *arguments: Any, **keywords: Any) -> Any:
        device = keywords.get("device")
        if device is None or torch.device(device).type != device_type:
            return base.__new__(cls, *arguments, **keywords)
        (given,) = arguments or (keywords.get("size", keywords.get("sequence", 0)),)
        make: Any = torch.empty if isinstance(given, int) else torch.tensor
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return make(given, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self: torch.UntypedStorage, size: int) -> Any:
        if self.device.type != device_type:
            return base.resize_(self, size)
        extension().resize_storage(self, size)
        return self

    _STORAGE.set(torch.UntypedStorage, "__new__", staticmethod(new))
    _STORAGE.set(torch.UntypedStorage, "resize_", resize_)


class _TensorType(type):
    """torch's own works everywhere but as a constructor."""

    own: type
    on_host: Any

    def __call__(cls, *arguments: Any, device: Any = None) -> Any:
        if len(arguments) == 1 and isinstance(arguments[0], cls.own):
            return arguments[0][...]  # type: ignore[index]
        return cls.on_host(*arguments).to("cuda" if device is None else device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.own)


def _supply_tensor_types() -> None:
    types = {}
    for name in (f"{kind}Tensor" for kind in _KINDS):
        own = getattr(torch.cuda, name)
        facts = {fact: getattr(own, fact) for fact in ("dtype", "layout", "is_cuda", "is_sparse")}
        # Tensor.type() reads a class's full name.
        full_name = f"torch.cuda.{name}"
        kind = _TensorType(full_name, (), facts | {"own": own, "on_host": getattr(torch, name)})
        _TENSORS.set(torch.cuda, name, kind)
        types[full_name] = types[kind] = kind  # type: ignore[index]
    set_on_host = torch.set_default_tensor_type

    def set_default_tensor_type(kind: Any, /) -> None:
        was_on_device = torch.get_default_device().type == "cuda"
        set_on_host(types[kind].on_host if kind in types else kind)
        if kind in types or was_on_device:
            torch.set_default_device("cuda" if kind in types else None)

    _TENSORS.set(torch, "set_default_tensor_type", set_default_tensor_type)


def _broadcast(tensor: torch.Tensor, devices: Sequence[int]) -> _Tensors:
    return [tensor.to(device) for device in devices]


def _broadcast_coalesced(tensors: _Tensors, devices: Sequence[int], _size: int) -> list[_Tensors]:
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _scatter(
    tensor: torch.Tensor, devices: Sequence[int], sizes: list[int] | None, dim: int, _streams: Any
) -> _Tensors:
    chunks = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=False)]


def _gather(tensors: _Tensors, dim: int, destination: int | None) -> torch.Tensor:
    device = "cpu" if destination == -1 else "cuda" if destination is None else destination
    return torch.cat([tensor.to(device) for tensor in tensors], dim)
