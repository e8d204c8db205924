"""The porting hooks that make `--dist-device=sim` work. Every pytest run imports this."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import pytest

from pytest_distparallel.compat import private_pytest

if TYPE_CHECKING:
    from pytest_distparallel import Device, World
    from pytest_distparallel.outcomes import Environment

NAME = "sim"


def pytest_distparallel_load_device(name: str, config: pytest.Config) -> Device | None:
    if name != NAME:
        return None
    from pytest_distparallel.sim.building import Unavailable
    from pytest_distparallel.sim.loading import load

    def announce(line: str) -> None:
        with private_pytest.uncaptured(config):
            print(f"distparallel: {line}", file=sys.stdout, flush=True)

    try:
        load(announce)
    except Unavailable as error:
        raise pytest.UsageError(f"--dist-device={NAME}: {error}") from None
    except KeyboardInterrupt:
        # This is too early for pytest to catch it.
        announce("interrupted")
        raise SystemExit(pytest.ExitCode.INTERRUPTED) from None
    return pytest_distparallel_device(name)


def pytest_distparallel_device(name: str) -> Device | None:
    if name != NAME:
        return None
    from pytest_distparallel import Device
    from pytest_distparallel.sim import device_module
    from pytest_distparallel.sim.loading import backend_name

    return Device(
        NAME,
        count=device_module.device_count(),
        backend=backend_name(),
        name=device_module.get_device_name(),
        capabilities=frozenset(
            {
                *("bfloat16", "float16", "float64", "memory_stats", "pinned_memory"),
                *("point_to_point", "shard_all_to_all", "sharded_rng"),
            }
        ),
        visibility_variable="SIM_VISIBLE_DEVICES",
        asynchronous=True,
        simulated=True,
        binds_groups=True,
        runs_in_order=True,
        host_id_variable="SIMCCL_HOSTID",
    )


def pytest_distparallel_planned(environment: Environment) -> None:
    if environment.device == NAME and {"gloo", f"{NAME}:gloo"} & {*environment.backend.split(",")}:
        raise pytest.UsageError(
            f"--dist-device={NAME}: gloo cannot move its tensors; leave out --dist-backend"
        )


def pytest_distparallel_blocked_threads(world: World) -> list[int] | None:
    if world.device.type != NAME:
        return None
    from pytest_distparallel.sim.extension import extension

    return list(extension().blocked_threads())
