"""A pytest plugin that plans the points, shows progress and saves each result as it arrives."""

from __future__ import annotations

import json
import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import pytest

from benchmarks.scaling.points import Method, Point, Result, plan, publish
from pytest_distparallel.controller.detection import import_requirements, select_device
from pytest_distparallel.options import Options
from pytest_distparallel.outcomes import Environment, Fault, RunFacts
from pytest_distparallel.results.files import write_atomically
from pytest_distparallel.suites.hybrid.layout import Layout, all_layouts

DEFAULT_WIDTHS = (96, 384)
_OUT_OF_MEMORY = re.compile(
    r"^E .*(MemoryError|out of memory|allocate memory|bad_alloc).*", re.IGNORECASE | re.MULTILINE
)
# Which line of a failure's story says most.
_CAUSES = {Fault.CRASHED: r"^(rank.* died.*)", Fault.HUNG: r"(\S.*)", Fault.FAILED: r"^E +(.*)"}


class Sweep:
    """Without layouts it takes all that fill the world, and without sizes the default widths."""

    def __init__(
        self,
        layouts: Sequence[Layout] | None,
        sizes: Sequence[tuple[int, int]] | None,
        offloads: Sequence[bool],
        method: Method,
        path: Path,
        progress: TextIO,
    ) -> None:
        self._layouts, self._sizes, self._offloads = layouts, sizes, offloads
        self._method, self._path, self._progress = method, path, progress
        self._points: dict[str, Point] = {}
        self.environment: Environment | None = None
        self.results: list[Result] = []

    @property
    def is_complete(self) -> bool:
        return bool(self._points) and len(self.results) == len(self._points)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        options = Options.read(session.config)
        import_requirements(session.config, options)
        selection = select_device(session.config, options, None)
        layouts = self._layouts or all_layouts(selection.world_size)
        layers = max(4, *(layout.pp for layout in layouts))
        sizes = self._sizes or [(layers, width) for width in DEFAULT_WIDTHS]
        points = plan(layouts, sizes, self._offloads, self._method)
        self._points = {str(point): point for point in points}
        publish(list(self._points.values()))
        if selection.fallback:
            self._say(f"fell back to CPU: {selection.fallback}")
        self._say(f"{len(self._points)} points on {selection.device.name} with {selection.backend}")
        self._say(f"{'':9} DPxTPxPP  size       parameters  offload")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A test that fails or skips in its setup has no call.
        if report.when == "teardown" or (report.when == "setup" and report.passed):
            return
        facts = RunFacts.of(report)
        if facts is not None:
            self.environment = facts.environment
        point = self._points[report.nodeid.rpartition("[")[2].rstrip("]")]
        self.results.append(_result(point, report, facts.fault if facts else None))
        self._say(f"{f'[{len(self.results)}/{len(self._points)}]':9} {_line(self.results[-1])}")
        write_atomically(self._path, json.dumps(self._document(), indent=1) + "\n")

    def _document(self) -> dict[str, Any]:
        return {
            "environment": self.environment and asdict(self.environment),
            "cpu_cores": os.cpu_count(),
            "method": asdict(self._method),
            "complete": self.is_complete,
            "results": [_flattened(result) for result in self.results],
        }

    def _say(self, line: str) -> None:
        print(line, file=self._progress, flush=True)


def _result(point: Point, report: pytest.TestReport, fault: Fault | None) -> Result:
    parameters = point.count_parameters()
    if report.passed:
        figures: dict[str, Any] = dict(report.user_properties)
        seconds = statistics.median(figures["each_step_seconds"])
        return Result(
            point, parameters, "ok", "", seconds, point.tokens_per_step / seconds, **figures
        )
    if isinstance(report.longrepr, tuple):
        return Result(point, parameters, "skipped", report.longrepr[2].removeprefix("Skipped: "))
    text = report.longreprtext
    if shortage := _OUT_OF_MEMORY.search(text):
        return Result(point, parameters, "out_of_memory", shortage[0].removeprefix("E").strip())
    fault = fault if fault in (Fault.CRASHED, Fault.HUNG) else Fault.FAILED
    cause = re.search(_CAUSES[fault], text, re.MULTILINE)
    return Result(point, parameters, fault.value, cause[1] if cause else text.partition("\n")[0])


def _flattened(result: Result) -> dict[str, Any]:
    fields = asdict(result)
    point = fields.pop("point")
    del point["method"]
    return {**point.pop("layout"), **point, **fields}


def _line(result: Result) -> str:
    point = result.point
    line = (
        f"{point.layout!s:9} {f'{point.layers}x{point.width}':8} {result.parameters:12,}  "
        f"{'on' if point.offload else 'off':7}"
    )
    if result.step_seconds is None or result.peak_memory_bytes is None:
        return f"{line} {result.outcome.replace('_', ' ')}: {result.message:.100}"
    return (
        f"{line} {result.step_seconds:7.3f} s/step {result.tokens_per_second:9,.0f} tokens/s "
        f"{result.peak_memory_bytes / 2**20:7,.0f} MiB"
    )
