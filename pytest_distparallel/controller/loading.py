"""Has the device that `--dist-device` names loaded, and made to measure if it is simulated."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pytest

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.launch.collection_watch import COLLECTION_WATCH
from pytest_distparallel.options import Options

if TYPE_CHECKING:
    from pytest_distparallel.devices import Device

_SIZING = Patch(
    Where.SIM,
    "The environment variables for the number of devices and their memory",
    "Ordinary tests and their children get what the options ask for",
)

_LOADED: pytest.StashKey[Device | None] = pytest.StashKey()


def load_device(config: pytest.Config, options: Options, is_rank: bool) -> None:
    """Once, and as early as this plugin is there: conftest.py may already look for the device."""
    if not options.device or _LOADED in config.stash or config.known_args_namespace.help:
        return
    with config.stash[COLLECTION_WATCH].ignoring():
        device = config.hook.pytest_distparallel_load_device(name=options.device, config=config)
        config.stash[_LOADED] = device
        # A rank has been given its own.
        if device and not is_rank:
            for name, value in sizing_variables(device, options.world_size, options.memory).items():
                config.add_cleanup(_SIZING.set_item(os.environ, name, value))
            if device.simulated and device.visibility_variable:
                import torch

                module = torch.get_device_module(device.tensor_type)
                config.stash[COLLECTION_WATCH].watch_counting(module, device.visibility_variable)


def loaded_device(config: pytest.Config) -> Device | None:
    return config.stash.get(_LOADED, None)


def sizing_variables(device: Device, count: int | None, memory: int | None) -> dict[str, str]:
    wanted = {device.count_variable: count, device.memory_variable: memory}
    return {name: str(value) for name, value in wanted.items() if name and value}


def check_memory_option(config: pytest.Config, options: Options) -> None:
    """Only on the command line, since one ini file serves runs on every device."""
    device = loaded_device(config)
    is_typed = options.memory and config.getoption("dist_memory") and not config.option.help
    if is_typed and not (device and device.memory_variable):
        raise pytest.UsageError(
            "--dist-memory needs a simulated device: add --dist-device=sim:cuda, or leave it out"
        )
