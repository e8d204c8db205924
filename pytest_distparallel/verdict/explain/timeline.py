"""Turns the ranks' calls and waits into a Chrome trace.

DDP's wait is one slice, which includes copying the gradients back. Across machines the rows are
only as well aligned as the clocks.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.messages import SpanBegan, SpanEnded
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.findings import name_module

# Of each rank's calls and waits, so many are kept from the start and from the end.
FIRST, LAST = 1000, 4000
_CALLERS = 4


@dataclass(frozen=True)
class _Span:
    began: SpanBegan
    end: float | None = None
    # For a call that waits for itself: when that wait began.
    waited_from: float | None = None


@dataclass
class _Row:
    first: list[_Span] = field(default_factory=list)
    last: deque[_Span] = field(default_factory=lambda: deque(maxlen=LAST))
    # By thread: the spans that it is inside, and a blocking call whose wait is yet to come.
    inside: dict[int, list[_Span]] = field(default_factory=dict)
    launched: dict[int, _Span] = field(default_factory=dict)
    count: int = 0
    seconds: float = 0

    def hear(self, event: SpanBegan | SpanEnded) -> None:
        inside = self.inside.setdefault(event.thread, [])
        if isinstance(event, SpanBegan):
            span, launch = _Span(event), self.launched.pop(event.thread, None)
            if launch and event.is_wait and launch.began.operation.issued == event.operation.issued:
                span = _Span(launch.began, waited_from=event.at)
            elif launch:
                self._keep(launch)
            inside.append(span)
        elif inside:
            span = replace(inside.pop(), end=event.at)
            if span.began.operation.blocks and not span.began.is_wait and not span.waited_from:
                self.launched[event.thread] = span
            else:
                self._keep(span)

    def _keep(self, span: _Span) -> None:
        self.count += 1
        self.seconds += (span.end or 0) - span.began.at
        (self.first if len(self.first) < FIRST else self.last).append(span)

    def spans(self) -> list[_Span]:
        unfinished = [span for spans in self.inside.values() for span in spans]
        return [*self.first, *self.last, *self.launched.values(), *unfinished]


class Timeline:
    def __init__(self, size: int, start: float) -> None:
        """Times are those of day, in seconds."""
        self._rows, self._start = [_Row() for _ in range(size)], start

    def hear(self, rank: int, event: SpanBegan | SpanEnded) -> None:
        self._rows[rank].hear(event)

    def trace(self, test: str, now: float, narrator: Narrator) -> dict[str, Any]:
        spans = [span for row in self._rows for span in row.spans()]
        # Another machine's clock may be ahead of ours, or behind it.
        start = min([self._start, *(span.began.at for span in spans)])
        end = max([now, *(span.end or span.began.at for span in spans)])
        writer = _Writer(start, end, narrator)
        events = [e for rank, row in enumerate(self._rows) for e in writer.row(rank, row)]
        return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"test": test}}


@dataclass(frozen=True)
class _Writer:
    start: float
    end: float
    narrator: Narrator

    def row(self, rank: int, row: _Row) -> Iterator[dict[str, Any]]:
        spans = sorted(row.spans(), key=lambda span: span.began.at)
        waited: Counter[int] = Counter()
        for span in spans:
            waited[span.began.operation.issued] += self._ticks(span.end) - self._ticks(
                span.began.at
            )
        total = row.seconds + sum(
            (span.end or self.end) - span.began.at
            for span in spans
            if span.end is None or span in row.launched.values()
        )
        name = f"rank {rank} (waited {total * 1000:.0f} ms)"
        yield {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": name}}
        yield {"ph": "M", "pid": rank, "name": "process_sort_index", "args": {"sort_index": rank}}
        names = dict.fromkeys(["", *(span.began.operation.thread for span in spans)])
        # Perfetto takes equal ids in two processes for one thread.
        places = {n: {"pid": rank, "tid": 1000 * (i + 1) + rank} for i, n in enumerate(names)}
        for thread, place in places.items():
            yield {"ph": "M", **place, "name": "thread_name", "args": {"name": thread or "main"}}
        for span in spans:
            call = span.began.operation
            arguments = self._arguments(call) | {"waited_ms": waited[call.issued] / 1000}
            if span.end is None:
                arguments["unfinished"] = True
            is_later = span.began.is_wait and call.number
            yield {
                "ph": "X",
                **places[call.thread],
                "name": f"wait for {call.name}" if is_later else call.name,
                "cat": "wait" if span.began.is_wait else "call",
                "ts": self._ticks(span.began.at),
                "dur": self._ticks(span.end) - self._ticks(span.began.at),
                "args": arguments,
            }
        if left_out := row.count - len(row.first) - len(row.last):
            at, name = self._ticks(row.first[-1].end), f"{left_out} calls and waits left out"
            yield {"ph": "i", **places[""], "s": "t", "name": name, "ts": at}

    def _ticks(self, at: float | None) -> int:
        """Whole microseconds, so that rounding cannot make neighbours overlap."""
        return round(((self.end if at is None else at) - self.start) * 1e6)

    def _arguments(self, call: Operation) -> dict[str, Any]:
        callers = [Frame(*line) for line in call.callers[:_CALLERS]]
        arguments = {
            "group": call.group,
            "bytes": call.nbytes,
            "caller": self.narrator.place(call.site) if call.site else None,
            "stack": " < ".join(f"{f.function} {self.narrator.place(f)}" for f in callers),
            "number": call.number or None,
            "data": call.data.removeprefix(", "),
            "peer": "any" if call.peer == lanes.ANY_SOURCE else call.peer,
            "module": call.module and name_module(call.module),
        }
        return {name: value for name, value in arguments.items() if value not in (None, "")}
