"""Lays the ranks' last calls side by side, and finds where their callers parted."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Mapping, Sequence

from pytest_distparallel.verdict.activities import Narrator, fold, name_module
from pytest_distparallel.verdict.wording import name_ranks
from pytest_distparallel.wire import lanes
from pytest_distparallel.wire.calls import Line, Module, Operation
from pytest_distparallel.wire.frames import Frame

_MOST_COLUMNS = 3
_LAST_CALLS = 3
_PARTED = "<- the callers part here"

# What a call is, and how a rank came to make it.
Route = tuple[str, Module | None, tuple[Line, ...]]


def route_of(call: Operation) -> Route:
    peer = "" if call.peer is None else "any" if call.peer == lanes.ANY_SOURCE else call.peer
    name = {"send": f"send to {peer}", "recv": f"recv from {peer}"}.get(call.name, call.name)
    return name, call.module, tuple((file, line, name) for file, line, name in call.callers)


def parting(routes: Sequence[Sequence[Route]]) -> int | None:
    """The place at which sequences that begin together first get out of step.

    Ranks may take different branches to calls that rightly pair up, as a root and the others do.
    Such a difference counts only if there is no call too many or too few.
    """
    first, *others = routes
    found = [place for other in others if (place := _out_of_step(first, other)) is not None]
    found = found or [p for other in others if (p := _difference(first, other, 0)) is not None]
    return min(found, default=None)


def _out_of_step(one: Sequence[Route], other: Sequence[Route]) -> int | None:
    steps = difflib.SequenceMatcher(None, one, other, autojunk=False).get_opcodes()
    for _, start, end, their_start, their_end in steps:
        if end - start != their_end - their_start:
            return _difference(one, other, start)
    return None


def _difference(one: Sequence[Route], other: Sequence[Route], start: int) -> int | None:
    pairs = enumerate(itertools.zip_longest(one, other))
    return next((place for place, (a, b) in pairs if place >= start and a != b), None)


def last_calls(recent: Mapping[int, Sequence[Operation]], at: Operation, narrator: Narrator) -> str:
    """The calls that led up to `at`, of all who should take part. Empty if that tells nothing."""
    members = [rank for rank in recent if rank in at.members or at.peer == lanes.ANY_SOURCE]
    if at.peer is not None or lanes.is_creation(at.lane) or not at.number:
        routes = {
            r: tuple(route_of(c) for c in recent[r][-_LAST_CALLS:] if c.number) for r in members
        }
        return _table("last calls, oldest first:", routes, range(_LAST_CALLS), None, None, narrator)
    numbered = {r: {c.number: c for c in recent[r] if c.lane == at.lane} for r in members}
    # A rank's record may not reach as far back as its peers'.
    first = max((min(calls) for calls in numbered.values() if calls), default=1)
    routes = {
        rank: tuple(route_of(calls[number]) for number in sorted(calls) if number >= first)
        for rank, calls in numbered.items()
    }
    if not routes:
        return ""
    parted = parting(list(dict.fromkeys(routes.values())))
    last = max(at.number - first, parted or 0)
    places = {*range(last - _LAST_CALLS + 1, last + 1)}
    places |= set() if parted is None else {parted - 1, parted}
    shown = sorted(place for place in places if place >= 0)
    return _table(f"last calls in {at.group}:", routes, shown, first, parted, narrator)


def _table(
    title: str,
    routes: Mapping[int, tuple[Route, ...]],
    places: Sequence[int],
    first_number: int | None,
    parted: int | None,
    narrator: Narrator,
) -> str:
    columns = fold(
        {r: tuple(own[p] if p < len(own) else None for p in places) for r, own in routes.items()}
    )
    every = [route for column in columns for route in column if route]
    rows = [row for row in zip(places, *columns, strict=True) if any(row[1:])]
    if len(columns) < 2 or (len(rows) < 2 and len({route[2] for route in every}) < 2):
        return ""
    # The frames that every call shares are those of a wrapper.
    wrapper = _shared_depth(every)
    lines = [["", *map(name_ranks, columns.values()), ""]]
    for before, (place, *calls) in zip([rows[0][0], *(row[0] for row in rows)], rows, strict=False):
        if place > before + 1:
            lines.append(["...", *[""] * (len(columns) + 1)])
        made = [route for route in calls if route]
        depth = _shared_depth(made) if len({route[2] for route in made}) > 1 else wrapper
        cells = [_cell(route, depth, narrator) if route else "-" for route in calls]
        number = "" if first_number is None else f"#{first_number + place}"
        lines.append([number, *cells, _PARTED * (place == parted)])
    if (left_out := len(columns) - _MOST_COLUMNS) > 0 and not narrator.is_verbose:
        lines = [[*line[: _MOST_COLUMNS + 1], line[-1]] for line in lines]
        lines[0][-1] = f"and {left_out} more"
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    padded = ("  ".join(map(str.ljust, line, widths)) for line in lines)
    return "\n".join([title, *(f"  {line}".rstrip() for line in padded)])


def _shared_depth(routes: Sequence[Route]) -> int:
    """How many of their innermost frames are the same. None counts if all of them are."""
    frames = itertools.zip_longest(*(route[2] for route in routes))
    return next((depth for depth, found in enumerate(frames) if len(set(found)) > 1), 0)


def _cell(route: Route, depth: int, narrator: Narrator) -> str:
    name, module, callers = route
    if module:
        return f"{name} for {name_module(module)}"
    if not callers:
        return name
    frame = Frame(*callers[min(depth, len(callers) - 1)])
    return f"{name} in {frame.function}, {narrator.place(frame)}"
