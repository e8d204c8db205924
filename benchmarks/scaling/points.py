"""What a sweep measures, and what it finds."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch

from pytest_distparallel.suites.gpt.model import GPT, GPTConfig
from pytest_distparallel.suites.hybrid.layout import Layout
from pytest_distparallel.suites.hybrid.text import VOCABULARY

# Spawned ranks share no objects with the sweep, but they inherit its environment.
_VARIABLE = "DISTPARALLEL_SCALING_POINTS"


@dataclass(frozen=True)
class Method:
    """What is the same for every point."""

    data_parallel: str
    context: int
    microbatch_rows: int
    warmup_steps: int
    timed_steps: int
    memory_limit_bytes: int | None


@dataclass(frozen=True)
class Point:
    layout: Layout
    layers: int
    width: int
    offload: bool
    heads: int
    rows: int
    method: Method

    def __str__(self) -> str:
        return f"{self.layout}-{self.layers}x{self.width}{'-offload' * self.offload}"

    @property
    def tokens_per_step(self) -> int:
        return self.rows * self.method.context

    def meta_model(self) -> GPT:
        config = GPTConfig(
            vocabulary=VOCABULARY,
            context=self.method.context,
            width=self.width,
            hidden=self.heads * math.ceil(4 * self.width / self.heads),
            heads=self.heads,
            head_width=math.ceil(self.width / self.heads),
            layers=self.layers,
        )
        with torch.device("meta"):
            return GPT(config)

    def count_parameters(self) -> int:
        return sum(weight.numel() for weight in self.meta_model().parameters())


@dataclass(frozen=True)
class Result:
    point: Point
    parameters: int
    outcome: str
    """ok, out_of_memory, crashed, hung, failed or skipped. Only the first has figures."""
    message: str = ""
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None
    each_step_seconds: Sequence[float] = ()
    losses: Sequence[float] = ()


def plan(
    layouts: Sequence[Layout],
    sizes: Sequence[tuple[int, int]],
    offloads: Sequence[bool],
    method: Method,
) -> list[Point]:
    """Every layout trains the same models on the same batches, so that their figures compare."""
    heads = math.lcm(4, *(layout.tp for layout in layouts))
    rows = method.microbatch_rows * math.lcm(*(layout.ranks for layout in layouts))
    return [
        Point(layout, layers, width, offload, heads, rows, method)
        for layers, width in sizes
        for layout in layouts
        for offload in offloads
    ]


def publish(points: Sequence[Point]) -> None:
    os.environ[_VARIABLE] = json.dumps([asdict(point) for point in points])


def published() -> list[Point]:
    return [
        Point(**f | {"layout": Layout(**f["layout"]), "method": Method(**f["method"])})
        for f in json.loads(os.environ[_VARIABLE])
    ]
