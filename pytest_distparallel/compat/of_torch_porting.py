"""Private names and patches that adding a device and its backend to torch needs.

torch is imported late, so that the caller can say so plainly if it is missing or will not do.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any


def outside_device() -> str | None:
    """The device that has taken torch's one place for a device from outside, if any."""
    import torch

    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def import_extension(name: str, file: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module


def register_device_module(
    device_type: str,
    module: ModuleType,
    initialise: Callable[[], None],
    is_in_bad_fork: Callable[[], bool],
) -> None:
    """Make `module` what `torch.get_device_module(device_type)` gives."""
    import torch

    # torch looks these up by name. Without the last, activation checkpointing does not replay the
    # device's random numbers.
    vars(module).update(_lazy_init=initialise, _is_in_bad_fork=is_in_bad_fork, _initialized=True)
    torch._register_device_module(device_type, module)


def list_device_for_backend(device_type: str, backend: str) -> None:
    import torch.distributed as dist

    dist.Backend.backend_capability[backend].append(device_type)


def backend_to_split(request: Any) -> Any:
    """The default group's backend, if torch means the one that it asks for to be split from it."""
    import torch.distributed as dist

    # torch tells a backend from outside only from 2.14.
    if hasattr(request, "split_from"):
        return request.split_from
    find: Any = dist.distributed_c10d._get_split_source
    world = dist.group.WORLD
    return find(world) if world and world.bound_device_id else None


def prefer_backend_of(device_type: str) -> None:
    """Make the device's own backend the default one of any group that has it."""
    import torch.distributed as dist

    register = dist.ProcessGroup._register_backend

    def _register_backend(group: Any, device: Any, kind: Any, *backend: Any) -> None:
        register(group, device, kind, *backend)
        if device.type == device_type and kind == dist.ProcessGroup.BackendType.CUSTOM:
            group._set_default_backend(kind)

    dist.ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign,assignment]


def before_each_split(prepare: Callable[[Any, Any], None]) -> None:
    """Call `prepare(group, backend)` for each backend of a group that is about to be split."""
    import torch.distributed as dist

    split = dist.ProcessGroup.split_group

    def split_group(group: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        for backend in map(group._get_backend, group._device_types):
            prepare(group, backend)
        return split(group, *arguments, **keywords)

    dist.ProcessGroup.split_group = split_group  # type: ignore[method-assign,assignment]
