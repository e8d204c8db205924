"""What the ranks run. Each point is a pytest test, so the plugin survives whatever befalls it."""

from __future__ import annotations

import math
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.scaling.points import Point, published
from pytest_distparallel.suites.hybrid.data_parallel import ddp, fsdp2
from pytest_distparallel.suites.hybrid.text import next_token_batch
from pytest_distparallel.suites.hybrid.training import Recipe, Trainer, adam
from pytest_distparallel.world import World

WRAPS = {"ddp": ddp, "fsdp2": fsdp2}


@pytest.mark.parametrize(
    "point",
    [
        pytest.param(
            point, id=str(point), marks=pytest.mark.world(point.layout.ranks, isolate=True)
        )
        for point in published()
    ],
)
def test_point(world: World, point: Point, record_property: Callable[[str, object], None]) -> None:
    method = point.method
    if point.layout.pp > point.layers:
        pytest.skip(f"{point.layers} layers cannot fill {point.layout.pp} stages")
    _limit_memory(world, method.memory_limit_bytes)
    memory_before = _peak_memory(world)
    recipe = Recipe(
        point.layout,
        WRAPS[method.data_parallel],
        adam,
        offload=point.offload,
        microbatch_rows=method.microbatch_rows,
    )
    trainer = Trainer(world, point.meta_model(), recipe, point.rows)

    seconds = []
    for step in range(method.warmup_steps + method.timed_steps):
        batch = next_token_batch(point.rows, method.context, world.device, seed=step)
        start = _time_when_all_are_idle(world)
        trainer.step(batch)
        seconds.append(_time_when_all_are_idle(world) - start)

    losses = [float(loss) for loss in trainer.losses]
    assert all(map(math.isfinite, losses)), f"training diverged: the losses were {losses}"
    peak = torch.tensor(_peak_memory(world) - memory_before, device=world.device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if world.rank == world.size - 1:  # It holds the last stage, and so the losses.
        record_property("each_step_seconds", seconds[method.warmup_steps :])
        record_property("peak_memory_bytes", int(peak))
        record_property("losses", losses)


def _time_when_all_are_idle(world: World) -> float:
    device = torch.get_device_module(world.device)
    device.synchronize()
    dist.barrier()
    device.synchronize()
    return time.perf_counter()


def _peak_memory(world: World) -> int:
    if world.supports("memory_stats"):
        return torch.get_device_module(world.device).max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _limit_memory(world: World, limit: int | None) -> None:
    if world.device.type != "cpu":
        if limit is not None:
            device = torch.get_device_module(world.device)
            total = device.get_device_properties(world.device).total_memory
            device.set_per_process_memory_fraction(min(1.0, limit / total))
    elif sys.platform == "linux":
        # Without a limit an allocation succeeds, and the kernel later kills whichever it likes.
        page = os.sysconf("SC_PAGE_SIZE")
        limit = limit or int(0.75 * page * os.sysconf("SC_PHYS_PAGES") / world.size)
        limit += page * int(Path("/proc/self/statm").read_text().split()[5])
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
