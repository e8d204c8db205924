"""The porting hooks behind `--dist-device=sim`, `sim:cuda` and `sim:xpu`. Every run imports it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

from distparallel_autoload import SIMULATED_TYPE
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.patches import Patch, Where

if TYPE_CHECKING:
    from pytest_distparallel import Device, World
    from pytest_distparallel.outcomes import Environment

_VARIABLE = Patch(
    Where.POSING, f"The environment variable `{SIMULATED_TYPE}`", "Child processes get the device"
)

NAME = "sim"
_TYPES = {NAME: NAME, "sim:cuda": "cuda", "sim:xpu": "xpu"}
NAMES = tuple(_TYPES)
COUNT_VARIABLE, MEMORY_VARIABLE = "DISTPARALLEL_SIM_COUNT", "DISTPARALLEL_SIM_MEMORY"
_POSED_BACKENDS = "nccl", "xccl"
# torch's device index is a signed byte.
_MOST_DEVICES = 127


def _loaded_type() -> str | None:
    """Without the import, which a run that simulates nothing can do without."""
    loading: Any = sys.modules.get(f"{__package__}.loading")
    return loading.loaded_type() if loading else None


def inherited_name() -> str | None:
    """The simulated device that this process has whatever its options say."""
    device_type = _loaded_type() or os.environ.get(SIMULATED_TYPE)
    return f"{NAME}:{device_type}" if device_type and device_type != NAME else None


def pytest_distparallel_load_device(name: str, config: pytest.Config) -> Device | None:
    if name.partition(":")[0] != NAME:
        return None
    if name not in _TYPES:
        raise pytest.UsageError(f"--dist-device={name}: give {' or '.join(_TYPES)}")
    from pytest_distparallel.sim.building import Unavailable
    from pytest_distparallel.sim.reporting import Refusals, UnusedDevice

    def announce(line: str) -> None:
        with private_pytest.uncaptured(config):
            print(f"distparallel: {line}", file=sys.stdout, flush=True)

    is_inherited = bool(os.environ.get(SIMULATED_TYPE))
    try:
        _load(name, config, announce)
    except Unavailable as error:
        raise pytest.UsageError(f"--dist-device={name}: {error}") from None
    except KeyboardInterrupt:
        # This is too early for pytest to catch it.
        announce("interrupted")
        raise SystemExit(pytest.ExitCode.INTERRUPTED) from None
    config.pluginmanager.register(Refusals())
    if not is_inherited:
        config.pluginmanager.register(_MustBeVisible(name))
    if name == NAME:
        config.pluginmanager.register(UnusedDevice())
    return _describe(name)


class _MustBeVisible:
    """Or ordinary tests would fall back to the CPU, and pass. A child may be meant to."""

    def __init__(self, name: str) -> None:
        self._name = name

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        from pytest_distparallel.sim.extension import extension

        if not extension().device_count():
            variable = extension().visibility_variable()
            raise pytest.UsageError(
                f"--dist-device={self._name}: no device is visible, because of {variable}"
            )


def _load(name: str, config: pytest.Config, announce: Callable[[str], None]) -> None:
    from pytest_distparallel.sim import loading

    if name != NAME:
        loading.check_reaches_children()
    # Or torch would load what this process has inherited, and wrap our error in its own.
    if SIMULATED_TYPE in os.environ:
        config.add_cleanup(_VARIABLE.set_item(os.environ, SIMULATED_TYPE, ""))
    loading.load(_TYPES[name], announce)
    if name != NAME:
        config.add_cleanup(_VARIABLE.set_item(os.environ, SIMULATED_TYPE, _TYPES[name]))


def pytest_distparallel_device(name: str) -> Device | None:
    """The other two are left to the detection that finds a GPU."""
    return _describe(name) if name == NAME else None


def _describe(name: str) -> Device:
    from dataclasses import replace

    from pytest_distparallel import Device
    from pytest_distparallel.sim.extension import DEVICE_NAME, extension
    from pytest_distparallel.sim.own_type import backend_name

    visibility_variable = extension().visibility_variable()
    device = Device(
        name,
        count=extension().device_count(),
        name=DEVICE_NAME,
        torch_type=_TYPES[name],
        visibility_variable=visibility_variable,
        simulated=True,
        max_count=None if visibility_variable in os.environ else _MOST_DEVICES,
        count_variable=COUNT_VARIABLE,
        memory_variable=MEMORY_VARIABLE,
    )
    if name != NAME:
        return device
    return replace(
        device,
        backend=backend_name(),
        capabilities=device.capabilities
        | {"memory_stats", "pinned_memory", "shard_all_to_all", "sharded_rng"},
        asynchronous=True,
        binds_groups=True,
        runs_in_order=True,
        host_id_variable="SIMCCL_HOSTID",
    )


def pytest_distparallel_planned(environment: Environment) -> None:
    if not (device_type := _TYPES.get(name := environment.device)):
        return
    parts = (part.rpartition(":") for part in environment.backend.split(","))
    backend = next((backend for served, _, backend in parts if served in ("", device_type)), "")
    if name == NAME and backend == "gloo":
        raise pytest.UsageError(
            f"--dist-device={NAME}: gloo cannot move its tensors; leave out --dist-backend"
        )
    # These choose among torch's own backends, of which a process simulates one.
    if name != NAME and backend.startswith(_POSED_BACKENDS) and backend not in _POSED_BACKENDS:
        raise pytest.UsageError(
            f"--dist-device={name}: {backend} is not simulated; leave out --dist-backend"
        )


def pytest_distparallel_blocked_threads(world: World) -> list[int] | None:
    if world.device.type != _loaded_type():
        return None
    from pytest_distparallel.sim.extension import extension

    return list(extension().blocked_threads())
