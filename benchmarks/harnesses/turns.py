"""Rivals take turns, so that a machine whose speed drifts favours none of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.harnesses import workloads
from benchmarks.harnesses.running import Harness, Run, check, folder_with, launch, ours, torchrun
from benchmarks.harnesses.workloads import Workload

Figures = dict[str, float]


@dataclass(frozen=True)
class Options:
    """What the command line asks of an experiment."""

    rounds: int
    scale: float = 1
    against: str | None = None
    whole_suites: bool = False

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


def wall_time(run: Run) -> float:
    return run.seconds


@dataclass(frozen=True)
class Rival:
    harness: Harness
    workload: Workload
    figure: Callable[[Run], float] = wall_time


def beside_torchrun(
    workload: Workload, figure: Callable[[Run], float] = wall_time
) -> dict[str, Rival]:
    return {
        "ours": Rival(ours(), workload, figure),
        "torchrun": Rival(torchrun(), workloads.for_torchrun(workload), figure),
    }


def alternate(turns: Mapping[str, Callable[[], float]], rounds: int) -> Figures:
    """The median for each name. Every other round runs backwards, so nobody is always first."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in reversed([*turns]) if number % 2 else turns:
            samples[name].append(turns[name]())
    for name, values in samples.items():
        if len(values) > 1:
            print(f"  ({name}: {len(values)} turns, from {min(values):.2f} to {max(values):.2f})")
    return {name: median(values) for name, values in samples.items()}


def take_turns(rivals: Mapping[str, Rival], rounds: int, *, memory: bool = False) -> Figures:
    def turn_of(rival: Rival, folder: Path) -> Callable[[], float]:
        def turn() -> float:
            run = launch(rival.harness, folder, memory=memory)
            check(run, rival.harness, rival.workload)
            return rival.figure(run)

        return turn

    with contextlib.ExitStack() as stack:
        turns = {
            name: turn_of(rival, stack.enter_context(folder_with(rival.workload.files)))
            for name, rival in rivals.items()
        }
        return alternate(turns, rounds)
