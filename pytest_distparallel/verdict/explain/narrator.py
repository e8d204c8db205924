"""Puts into words where ranks are and what they were doing. Pure, but for reading source lines."""

from __future__ import annotations

import itertools
import linecache
import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.protocol.messages import Position
from pytest_distparallel.protocol.stacks import (
    TELLS_CALLS_APART,
    Frame,
    users_line,
    without_harness,
)
from pytest_distparallel.verdict.findings import Activity, describe
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.wording import count, fold, name_ranks

_DEEPEST_STACK = 30
_MOST_TESTS = 3
# What fits a screen: so many groups of ranks, so many frames among them, and lines for each frame.
_MOST_STACKS, _MOST_FRAMES, _CONTEXT = 4, 10, 4
_PLURALS = {"waits": "wait", "is": "are", "does": "do", "has": "have"}


@dataclass(frozen=True)
class Narrator:
    """Paths are shown relative to `directory`."""

    directory: str
    # pytest's --tb style, its --full-trace, and whether it was asked to leave nothing out.
    style: str = "auto"
    is_full: bool = False
    is_verbose: bool = False
    # Not for an ordinary test, which has none.
    names_ranks: bool = True

    def place(self, frame: Frame) -> str:
        inside = frame.file.startswith(self.directory + os.sep)
        file = os.path.relpath(frame.file, self.directory) if inside else frame.file
        if not (inside and frame.owner == "user"):
            file = file.rpartition("-packages/")[2]
        return f"{file}:{frame.line}"

    def earlier_tests(self, tests: Sequence[str], current: str) -> str:
        """For a failure on ranks that have been used before."""
        file = f"{current.partition('::')[0]}::"
        shown = tests if self.is_verbose else tests[-_MOST_TESTS:]
        names = ", ".join(test.removeprefix(file) for test in shown)
        if hidden := len(tests) - len(shown):
            names = f"{count(hidden, 'test')} that -v lists, then {names}"
        return f"These ranks first ran {names}.\n--dist-isolate rules out what those left behind."

    def table(self, rows: Mapping[int, Activity]) -> str:
        """One line for each group of ranks that are doing the same thing."""
        folded = sorted(fold(rows).items(), key=lambda entry: entry[0].site is None)
        return self.align([(ranks, (row,)) for row, ranks in folded])

    def steps(self, rows: Mapping[int, Sequence[Activity]]) -> str:
        """The same, for ranks that have several lines each."""
        folded = [
            (ranks, row) for row, ranks in fold({r: tuple(s) for r, s in rows.items()}).items()
        ]
        shown = folded if self.is_verbose else folded[:_MOST_STACKS]
        others = [rank for ranks, _ in folded[len(shown) :] for rank in ranks]
        return self.align(shown) + (f"\n  and more on {name_ranks(others)}" if others else "")

    def align(self, rows: Sequence[tuple[Sequence[int], Sequence[Activity]]]) -> str:
        lines = []
        for ranks, steps in rows:
            for index, step in enumerate(steps):
                verb, space, rest = step.doing.partition(" ")
                doing = _PLURALS.get(verb, verb) + space + rest if len(ranks) > 1 else step.doing
                who = "" if index or not self.names_ranks else name_ranks(ranks)
                lines.append((who, doing, self.place(step.site) if step.site else ""))
        left = max((len(line[0]) for line in lines), default=0)
        middle = max((len(line[1]) for line in lines if line[2]), default=0)
        return "\n".join(f"  {a:<{left}}  {b:<{middle}}   {c}".rstrip() for a, b, c in lines)

    def stack(self, frames: Sequence[Frame], most: int = _DEEPEST_STACK) -> str:
        """Libraries' frames are left out from its middle until it fits. The user's never are."""
        frames = without_harness(frames)
        if self.is_full or self.is_verbose:
            return "\n".join(map(self._entry, frames))
        # A recursion shows each of its frames where it first and last comes.
        ends = {*{f: i for i, f in enumerate(frames)}.values(), *map(frames.index, set(frames))}
        kept = set(ends if len(frames) > most + 1 else range(len(frames)))
        if (excess := len(kept) - most) > 1:
            others = [index for index in sorted(kept) if frames[index].owner != "user"]
            start = max(0, len(others) - excess) // 2
            kept.difference_update(others[:-1][start : start + excess])
        entries = []
        for is_kept, run in itertools.groupby(range(len(frames)), kept.__contains__):
            shown = [self._entry(frames[index]) for index in run]
            entries += (
                shown if is_kept or len(shown) == 1 else [f"  ... {len(shown)} more frames ..."]
            )
        return "\n".join(entries)

    def _entry(self, frame: Frame) -> str:
        title = f"  {self.place(frame)} in {frame.function}"
        if self.style == "native":
            title = f'  File "{frame.file}", line {frame.line}, in {frame.function}'
        lines = linecache.getlines(frame.file)[: frame.line][-_CONTEXT:]
        if self.style != "long" or not lines:
            return f"{title}\n    {linecache.getline(frame.file, frame.line).strip()}".rstrip()
        starts = [i for i, line in enumerate(lines) if f"def {frame.function}(" in line]
        *before, last = textwrap.dedent("".join(lines[max(starts, default=0) :])).splitlines() or [
            ""
        ]
        return "\n".join([title, *(f"      {line}".rstrip() for line in before), f"  >   {last}"])

    def stacks(self, records: Iterable[RankRecord], with_torch: bool = True) -> str:
        """The stack of every rank that is still at work, identical ones folded."""
        everything = with_torch or self.is_full
        stacks = fold(
            {
                record.rank: frames
                for record in records
                if (
                    frames := tuple(
                        frame
                        for frame in without_harness(frames_of(record))
                        if everything or frame.owner in TELLS_CALLS_APART
                    )
                )
            }
        )
        shown = list(stacks)[: None if self.is_verbose or self.is_full else _MOST_STACKS]
        most = _DEEPEST_STACK if with_torch else max(3, _MOST_FRAMES // max(len(shown), 1))
        texts = [
            f"stack of {name_ranks(stacks[each])}:\n{self.stack(each, most)}" for each in shown
        ]
        if others := [
            rank for each, ranks in stacks.items() if each not in shown for rank in ranks
        ]:
            texts.append(f"-v shows the stacks of {name_ranks(others)} too.")
        return "\n\n".join(texts)


def frames_of(record: RankRecord) -> Sequence[Frame]:
    if record.stack:
        return record.stack.frames
    return record.position.frames if record.position else ()


def operation_by_id(position: Position | None, issued: int | None) -> Operation | None:
    operations = position.operations if position else ()
    return next((operation for operation in operations if operation.issued == issued), None)


def awaited_by(record: RankRecord) -> Operation | None:
    position = record.position
    if position is None:
        return None
    return operation_by_id(position, max(position.waits[0]) if position.waits else position.awaited)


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
    stuck = stuck or awaited_by(record)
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
    return f"{'finished' if record.is_watched else 'finished the test'} after {done}"


def skip_reason(longrepr: Sequence[object]) -> str:
    return str(longrepr[-1]).removeprefix("Skipped: ")
