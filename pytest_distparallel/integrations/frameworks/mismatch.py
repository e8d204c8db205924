"""Decides whether accelerate or Lightning has joined the world, and says what to set. Pure."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """A rank's, in its world."""

    size: int
    local_size: int
    device_type: str
    device_index: int | None


def mismatch(setup: Setup, place: Place) -> tuple[str, str] | None:
    """What is wrong, and what to do about it."""
    if setup.start_method and place.size > 1:
        return (
            f"{setup.framework} did not join the world: every rank would start processes "
            f"of its own, by {setup.start_method}",
            'Pass strategy="ddp", or a DDPStrategy with no start_method=.',
        )
    faults = []
    if setup.processes != place.size and not setup.chose_one_process:
        processes = f"{setup.processes} process{'' if setup.processes == 1 else 'es'}"
        faults.append(f"has {processes} in a world of {place.size}")
    is_elsewhere = setup.device_type != place.device_type and not setup.chose_device
    if is_elsewhere:
        faults.append(f"is on {setup.device_type} where the rank is on {place.device_type}")
    elif not faults and _has_another_index(setup, place):
        theirs, ours = (f"{each.device_type}:{each.device_index}" for each in (setup, place))
        faults.append(f"is on {theirs} where the rank is on {ours}")
    if faults:
        fault = f"{setup.framework} did not join the world: it {', and '.join(faults)}"
        return fault, _advice(setup, place, is_elsewhere)
    if setup.dropped_plugin:
        return (
            f"accelerate dropped its {setup.dropped_plugin} plugin on {setup.device_type}, "
            "and would shard nothing",
            "Run the test on GPUs, and give the plugin to its first Accelerator.",
        )
    return None


def _has_another_index(setup: Setup, place: Place) -> bool:
    # A process that works alone takes the first device, and no index means the current one.
    if setup.chose_device or setup.chose_one_process:
        return False
    return place.device_index is not None and setup.device_index not in (None, place.device_index)


def _advice(setup: Setup, place: Place, is_elsewhere: bool) -> str:
    if is_elsewhere and setup.device_type == "cpu" and not setup.is_inherited:
        return f"It does not find the device {place.device_type}: pass {_OTHER_DEVICES}."
    if setup.is_inherited:
        return (
            "It was set up before the ranks were forked: do that in a test or a fixture, "
            "or pass --dist-start-method=auto."
        )
    if setup.framework != ACCELERATE:
        if setup.processes == place.size or setup.chose_one_process:
            return "Pass accelerator= and devices= that give each rank its world.device."
        nodes = place.size // place.local_size
        return f"Pass devices={place.local_size} and num_nodes={nodes}."
    if place.device_type == "cpu":
        return f"Set {USE_CPU}=1, and leave LOCAL_RANK set."
    if setup.processes == place.size:
        return "Set ACCELERATE_TORCH_DEVICE to world.device."
    return f"It has no backend for {place.device_type}, or no LOCAL_RANK: pass {_OTHER_DEVICES}."


ACCELERATE, LIGHTNING = "accelerate", "Lightning"
_OTHER_DEVICES = "--dist-device=cpu or sim:cuda"
USE_CPU = "ACCELERATE_USE_CPU"


@dataclass(frozen=True)
class Setup:
    """How a framework has set itself up in this process."""

    framework: str
    processes: int
    device_type: str
    device_index: int | None
    # Whether the user asked for a process that works alone, and for this device.
    chose_one_process: bool = False
    chose_device: bool = False
    # Whether it was made in the process of which this rank is a fork.
    is_inherited: bool = False
    # One that accelerate was given and does not apply.
    dropped_plugin: str | None = None
    # How it would start processes of its own, in place of using the ranks.
    start_method: str | None = None
