"""Lays one machine's ranks out as nodes, for `--dist-nodes` and `world(nodes=)`. Pure.

Nodes have equal numbers of consecutive ranks, as under torchrun. Each sees only its own devices.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from pytest_distparallel.devices import DeviceError, Selection
from pytest_distparallel.options import MAX_WORLD_SIZE
from pytest_distparallel.outcomes import UNSUPPORTED_PREFIX
from pytest_distparallel.wording import count, fold, name_ranks


def layout(size: int, nodes: int) -> list[int]:
    """Each rank's node."""
    return [rank * nodes // size for rank in range(size)]


def devices_of(node: int, local_size: int, available: Sequence[int]) -> list[int]:
    """A node's devices. Nodes that share them take them in turn."""
    first = node * local_size
    return [available[(first + i) % len(available)] for i in range(min(local_size, len(available)))]


def default_size(selection: Selection, nodes: int, least: int = 1) -> int:
    """The multiple of `nodes` that is next below the run's size, unless that is too few."""
    size = min(selection.world_size, nodes * _most_on_a_node(selection))
    return nodes * max(size // nodes, math.ceil(least / nodes))


def _most_on_a_node(selection: Selection) -> int:
    """With --dist-share-devices, `LOCAL_RANK` must still name a device."""
    return (selection.poses_as_machines and selection.device.count) or MAX_WORLD_SIZE


def obstacle(selection: Selection, size: int, nodes: int, machines: Sequence[int]) -> str | None:
    """Why a world cannot have this many nodes. `machines` has the real one of each rank."""
    device, spanned = selection.device, len(set(machines[:size]))
    if spanned > 1:
        if spanned == nodes:
            return None
        return f"needs {count(nodes, 'node')}, and its {size} ranks are on {spanned} machines"
    if size % nodes:
        return f"has {size} ranks, which do not divide into {nodes} nodes"
    if size // nodes > (most := _most_on_a_node(selection)):
        return (
            f"needs {size // nodes} {device.type} devices for each node, "
            f"and {most} {'is' if most == 1 else 'are'} visible"
        )
    if nodes > 1 and device.count and not device.visibility_variable:
        lack = f"{device.type} has no visibility_variable with which to give a node its devices"
        return UNSUPPORTED_PREFIX + lack
    return None


def fit_run(selection: Selection, nodes: int, is_size_given: bool) -> Selection:
    """The run's default size, for --dist-nodes. Raises DeviceError if no test could have it."""
    size = selection.world_size if is_size_given else default_size(selection, nodes)
    if selection.cap is not None and size > selection.cap:
        raise DeviceError(
            f"--dist-nodes={nodes}: each node needs a {selection.device.type} device, and only "
            f"{selection.cap} can run here; pass --dist-share-devices, or change --dist-device"
        )
    if problem := obstacle(selection, size, nodes, ()):
        if problem.startswith(UNSUPPORTED_PREFIX):
            raise DeviceError(f"--dist-nodes={nodes}: {problem.removeprefix(UNSUPPORTED_PREFIX)}")
        raise DeviceError(
            f"--dist-nodes={nodes}: the world {problem}; change --dist-nodes or --dist-world-size"
        )
    return replace(selection, world_size=size)


def describe(size: int, nodes: int, failed: Collection[int], has_devices: bool) -> str:
    """For a failure, which the same test may not have on one node."""
    local_size = size // nodes
    devices = f"{count(local_size, 'device')} and " * has_devices
    lines = [
        f"The ranks were laid out as {nodes} nodes, each with {devices}its own dist_node_tmp_path:"
    ]
    ranks_on = fold(dict(enumerate(layout(size, nodes))))
    for node, ranks in ranks_on.items():
        own = [rank for rank in ranks if rank in failed]
        local = ", ".join(str(rank % local_size) for rank in own)
        note = f"; {name_ranks(own)} failed, with LOCAL_RANK {local}" * bool(own)
        lines.append(f"  node {node} has {name_ranks(ranks)}{note}")
    return "\n".join(lines)
