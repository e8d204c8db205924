"""Draws step time, peak memory and throughput against the parameter count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.scaling.points import Result
from pytest_distparallel.outcomes import Environment

_PANELS: dict[str, Callable[[Any], float]] = {
    "seconds per step": lambda result: result.step_seconds,
    "peak memory of the fullest rank (MiB)": lambda result: result.peak_memory_bytes / 2**20,
    "tokens per second": lambda result: result.tokens_per_second,
}
_STYLES: dict[bool, dict[str, Any]] = {
    False: {"linestyle": "-", "marker": "o"},
    True: {"linestyle": "--", "marker": "o", "markerfacecolor": "white"},
}
_FAILURE_MARKERS = {"out_of_memory": "^", "crashed": "X", "hung": "s", "failed": "v"}


def draw(results: Sequence[Result], environment: Environment, path: Path) -> None:
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    layouts = list(dict.fromkeys(result.point.layout for result in results))
    palette = colormaps["tab10" if len(layouts) <= 10 else "tab20"]
    colours = {layout: palette(index % palette.N) for index, layout in enumerate(layouts)}
    for axes, (label, value) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        for layout, colour in colours.items():
            for offload, style in _STYLES.items():
                line = sorted(
                    (result.parameters, value(result))
                    for result in results
                    if (result.point.layout, result.point.offload) == (layout, offload)
                    and result.outcome == "ok"
                )
                if line:
                    axes.plot(*zip(*line, strict=True), color=colour, markersize=5, **style)
        axes.set(xlabel="parameters", ylabel=label, xscale="log", yscale="log")
        _mark_failures(axes, results, colours)
        _place_ticks(axes, [result.parameters for result in results])

    first = results[0].point
    figure.suptitle(
        f"GPT training on {environment.device_name} with {environment.backend}, "
        f"torch {environment.torch_version}, {first.method.data_parallel.upper()}, "
        f"{first.tokens_per_step:,} tokens per step",
        parse_math=False,
    )
    figure.legend(
        handles=_legend(results, colours), title="DP x TP x PP", loc="outside right center"
    )
    figure.savefig(path, dpi=110)


def _mark_failures(axes: Axes, results: Sequence[Result], colours: dict[Any, Any]) -> None:
    """They have no value, so they are stacked in a band above the data."""
    failures = [result for result in results if result.outcome in _FAILURE_MARKERS]
    if not failures:
        return
    tallest = max(Counter(result.parameters for result in failures).values())
    spacing = min(0.04, 0.4 / tallest)
    low, high = axes.get_ylim()
    axes.set_ylim(low, low * (high / low) ** (1 / (1 - spacing * (tallest + 1))))
    stacked: Counter[int] = Counter()
    for result in failures:
        stacked[result.parameters] += 1
        colour = colours[result.point.layout]
        axes.plot(
            result.parameters,
            1 - spacing * stacked[result.parameters],
            marker=_FAILURE_MARKERS[result.outcome],
            color=colour,
            markerfacecolor="white" if result.point.offload else colour,
            transform=axes.get_xaxis_transform(),
        )


def _place_ticks(axes: Axes, parameters: Sequence[int]) -> None:
    margin = 1.2 * (max(parameters) / min(parameters)) ** 0.03
    axes.set_xlim(min(parameters) / margin, max(parameters) * margin)
    for axis, formatter in (axes.xaxis, EngFormatter()), (axes.yaxis, StrMethodFormatter("{x:,g}")):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_major_formatter(formatter)
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _legend(results: Sequence[Result], colours: dict[Any, Any]) -> list[Line2D]:
    handles = [
        Line2D([], [], color=colour, label=str(layout)) for layout, colour in colours.items()
    ]
    for offload in sorted({result.point.offload for result in results}):
        label = f"offloading {'on' if offload else 'off'}"
        handles.append(Line2D([], [], color="grey", label=label, **_STYLES[offload]))
    for outcome, marker in _FAILURE_MARKERS.items():
        if any(result.outcome == outcome for result in results):
            label = outcome.replace("_", " ")
            handles.append(Line2D([], [], color="grey", label=label, marker=marker, linestyle=""))
    return handles
