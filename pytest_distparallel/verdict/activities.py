"""Puts into words where ranks are and what they were doing. Pure, but for reading source lines."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.wording import count, name_ranks
from pytest_distparallel.wire import lanes
from pytest_distparallel.wire.calls import Operation
from pytest_distparallel.wire.frames import Frame, users_line, without_harness
from pytest_distparallel.wire.messages import Position

T = TypeVar("T")

_DEEPEST_STACK = 30
_PLURALS = {"waits": "wait", "is": "are", "does": "do"}


@dataclass(frozen=True)
class Activity:
    """What one rank is doing, in the third person, and at which line."""

    doing: str
    site: Frame | None = None


@dataclass(frozen=True)
class Narrator:
    """Paths are shown relative to `directory`."""

    directory: str

    def place(self, frame: Frame) -> str:
        inside = frame.file.startswith(self.directory + os.sep)
        file = os.path.relpath(frame.file, self.directory) if inside else frame.file
        return f"{file.rpartition('-packages/')[2]}:{frame.line}"

    def table(self, rows: Mapping[int, Activity]) -> str:
        """One line for each group of ranks that are doing the same thing."""
        lines = []
        for row, ranks in fold(rows).items():
            verb, space, rest = row.doing.partition(" ")
            doing = _PLURALS.get(verb, verb) + space + rest if len(ranks) > 1 else row.doing
            lines.append((name_ranks(ranks), doing, self.place(row.site) if row.site else ""))
        lines.sort(key=lambda line: not line[2])
        who = max((len(line[0]) for line in lines), default=0)
        what = max((len(line[1]) for line in lines if line[2]), default=0)
        return "\n".join(f"  {a:<{who}}  {b:<{what}}   {c}".rstrip() for a, b, c in lines)

    def stack(self, frames: Sequence[Frame]) -> str:
        shown = without_harness(frames)
        lines = [
            f"  {self.place(frame)} in {frame.function}\n"
            f"    {linecache.getline(frame.file, frame.line).strip()}".rstrip()
            for frame in shown
        ]
        if len(lines) > _DEEPEST_STACK:
            half = _DEEPEST_STACK // 2
            lines[half:-half] = [f"  ... {len(lines) - 2 * half} more frames ..."]
        return "\n".join(lines)

    def stacks(self, records: Iterable[RankRecord]) -> str:
        """The stack of every rank that is still at work, identical ones folded."""
        texts = {record.rank: self.stack(frames_of(record)) for record in records}
        return "\n\n".join(
            f"stack of {name_ranks(ranks)}:\n{text}" for text, ranks in fold(texts).items() if text
        )


def fold(by_rank: Mapping[int, T]) -> dict[T, list[int]]:
    folded: dict[T, list[int]] = {}
    for rank, value in sorted(by_rank.items()):
        folded.setdefault(value, []).append(rank)
    return folded


def frames_of(record: RankRecord) -> Sequence[Frame]:
    if record.stack:
        return record.stack.frames
    return record.position.frames if record.position else ()


def describe(operation: Operation) -> str:
    if operation.lane.startswith("new split "):
        return f"{operation.name}, a split that needs all of {operation.group}"
    if lanes.is_creation(operation.lane):
        return f"{operation.name} for {operation.group}"
    if operation.peer is None:
        text = f"{operation.name} #{operation.number} of {operation.group}"
    else:
        peer = "any rank" if operation.peer == lanes.ANY_SOURCE else f"rank {operation.peer}"
        direction = "to" if operation.name == "send" else "from"
        tag = f" with tag {operation.tag}" if operation.tag else ""
        text = f"{operation.name} #{operation.number} {direction} {peer}{tag} in {operation.group}"
    return f"{text}, {operation.data}" if operation.data else text


def operation_by_id(position: Position | None, issued: int | None) -> Operation | None:
    operations = position.operations if position else ()
    return next((operation for operation in operations if operation.issued == issued), None)


def activity_of(record: RankRecord, stuck: Operation | None) -> Activity:
    """For a rank that is neither dead nor the cause of a failure."""
    position, site = record.position, users_line(frames_of(record))
    if record.finished or (position and position.phase == "finished"):
        return Activity(_finished(record))
    if record.stack and record.stack.stopped:
        return Activity("is stopped by a signal", site)
    if record.stack or position is None:
        return Activity("does not answer, as when native code holds the GIL", site)
    phase = "" if position.phase == "call" else f" (in {position.phase})"
    if stuck is None and position.waits:
        stuck = operation_by_id(position, max(position.waits[0]))
    if stuck is None:
        return Activity(f"is still running{phase}", site)
    if position.synchronizing:
        return Activity(
            f"waits in a device synchronize, behind {describe(stuck)}{phase}", stuck.site
        )
    return Activity(f"waits in {describe(stuck)}{phase}", site or stuck.site)


def _finished(record: RankRecord) -> str:
    tally = record.finished.tally.lanes if record.finished else {}
    transfers = sum(entry[1] for lane, entry in tally.items() if lanes.is_transfer(lane))
    creations = sum(entry[1] for lane, entry in tally.items() if lanes.is_creation(lane))
    done = count(sum(entry[1] for entry in tally.values()) - transfers - creations, "collective")
    if transfers:
        done += f" and {count(transfers, 'transfer')}"
    for result in record.phases:
        if result.outcome == "skipped":
            return f"skipped the test ({skip_reason(result.longrepr)}) after {done}"
    return f"finished the test after {done}"


def skip_reason(longrepr: Sequence[object]) -> str:
    return str(longrepr[-1]).removeprefix("Skipped: ")
