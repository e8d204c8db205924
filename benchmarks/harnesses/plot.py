"""Draws whichever of the comparisons were run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harnesses.experiments import TEST_COUNTS, Figures

_OURS, _PEER = "#1f6fb2", "#9aa3ab"


def _bars(axes: Any, figures: Figures, unit: str) -> None:
    names = sorted(figures, key=lambda name: -figures[name])
    colours = [_OURS if name.startswith("ours") else _PEER for name in names]
    bars = axes.barh(names, [figures[name] for name in names], color=colours)
    digits = 1 if unit == "s" else 0
    axes.bar_label(bars, [f" {figures[name]:,.{digits}f} {unit}" for name in names])


def _peers(axes: Any, figures: Figures) -> None:
    _bars(axes, {name: value for name, value in figures.items() if name != "floor"}, "s")
    axes.set(title="200 all-reduce tests on 4 ranks", xlabel="seconds (log scale)", xscale="log")
    axes.set_xlim(1, 6 * max(figures.values()))


def _memory(axes: Any, figures: Figures) -> None:
    _bars(axes, figures, "MB")
    axes.set(title="Memory of all processes", xlabel="peak PSS, MB")
    axes.set_xlim(0, 1.25 * max(figures.values()))


def _test_count(axes: Any, figures: Figures) -> None:
    for name, colour in (("ours", _OURS), ("torchrun", _PEER)):
        seconds = [figures[f"{name} ms at {count}"] * count / 1000 for count in TEST_COUNTS]
        axes.plot(TEST_COUNTS, seconds, "o-", color=colour, label=name)
    axes.legend(frameon=False)
    axes.set(title="Empty tests on 4 ranks", xlabel="tests", ylabel="seconds", xlim=0, ylim=0)


def _world_size(axes: Any, figures: Figures) -> None:
    sizes = [int(size) for size in figures]
    axes.plot(sizes, list(figures.values()), "o-", color=_OURS)
    axes.set(title="A run of 20 all-reduce tests", xlabel="world size", ylabel="seconds")
    axes.set(xticks=sizes, ylim=0)


_PANELS = {"peers": _peers, "memory": _memory, "test_count": _test_count, "world_size": _world_size}


def draw(results: Mapping[str, Figures], path: Path) -> bool:
    names = [name for name in _PANELS if name in results]
    if not names:
        return False
    rows = (len(names) + 1) // 2
    figure = Figure(figsize=(11, 3.1 * rows), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 2, index)
        axes.spines[["top", "right"]].set_visible(False)
        _PANELS[name](axes, results[name])
    figure.savefig(path, dpi=100)
    return True
