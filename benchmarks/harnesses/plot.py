"""Draws whichever of the comparisons were run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harnesses.turns import Figures

_OURS, _PEER = "#1f6fb2", "#9aa3ab"


def _bars(title: str, unit: str, axes: Any, figures: Figures) -> None:
    names = sorted((name for name in figures if name != "floor"), key=lambda name: -figures[name])
    colours = [_OURS if name.startswith("ours") else _PEER for name in names]
    bars = axes.barh(names, [figures[name] for name in names], color=colours)
    digits = 1 if unit == "s" else 0
    axes.bar_label(bars, [f" {figures[name]:,.{digits}f} {unit}" for name in names])
    axes.set(title=title, xlim=(0, 1.3 * max(figures.values())), xticks=[])
    axes.spines["bottom"].set_visible(False)


def _test_count(axes: Any, figures: Figures) -> None:
    for name, colour in (("ours", _OURS), ("torchrun", _PEER)):
        prefix = f"{name} ms at "
        counts = [int(key.removeprefix(prefix)) for key in figures if key.startswith(prefix)]
        seconds = [figures[f"{prefix}{count}"] * count / 1000 for count in counts]
        axes.plot(counts, seconds, "o-", color=colour, label=name)
    axes.legend(frameon=False)
    axes.set(title="Empty tests on 4 ranks", xlabel="tests", ylabel="seconds", xlim=0, ylim=0)


def _world_size(axes: Any, figures: Figures) -> None:
    sizes = [int(size) for size in figures]
    axes.plot(sizes, list(figures.values()), "o-", color=_OURS)
    axes.set(title="A run of 20 all-reduce tests", xlabel="world size", ylabel="seconds")
    axes.set(xticks=sizes, ylim=0)


_PANELS: dict[str, Callable[[Any, Figures], None]] = {
    "few_tests": partial(_bars, "200 all-reduce tests", "s"),
    "many_tests": partial(_bars, "2,000 all-reduce tests", "s"),
    "with_plugins": partial(_bars, "10,000, with pytest-timeout and xdist loaded", "s"),
    "dist_all": partial(_bars, "20 tests that read RANK, 5 failing", "s"),
    "isolate": partial(_bars, "200 tests, each on new ranks", "s"),
    "spawn": partial(_bars, "20 tests that call mp.spawn", "s"),
    "dtensor": partial(_bars, "20 DTensorTestBase tests", "s"),
    "continuous": partial(_bars, "200 tests in 10 classes", "s"),
    "suites": partial(_bars, "Tests of the bundled suites", "s"),
    "memory": partial(_bars, "Peak PSS of all processes", "MB"),
    "test_count": _test_count,
    "world_size": _world_size,
}


def draw(results: Mapping[str, Figures], path: Path) -> bool:
    names = [name for name in _PANELS if name in results]
    if not names:
        return False
    rows = (len(names) + 1) // 2
    figure = Figure(figsize=(11, 2.2 * rows), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 2, index)
        axes.spines[["top", "right"]].set_visible(False)
        _PANELS[name](axes, results[name])
    figure.savefig(path, dpi=100)
    return True
