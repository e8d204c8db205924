"""Lays the ranks' last calls side by side, and finds where their callers parted."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Collection, Mapping, Sequence

from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Line, Module, Operation
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.findings import name_module
from pytest_distparallel.wording import fold, name_ranks

_MOST_COLUMNS = 3
_LAST_CALLS = 3
_PARTED = "<- the callers part here"

# What a call is, and how a rank came to make it.
Route = tuple[str, Module | None, tuple[Line, ...]]


def route_of(call: Operation) -> Route:
    peer = "" if call.peer is None else "any" if call.peer == lanes.ANY_SOURCE else call.peer
    name = {"send": f"send to {peer}", "recv": f"recv from {peer}"}.get(call.name, call.name)
    return name, call.module, tuple((file, line, name) for file, line, name in call.callers)


def first_difference(routes: Sequence[Sequence[Route]]) -> int | None:
    """The place at which sequences that begin together first get out of step.

    Ranks may take different branches to calls that rightly pair up, as a root and the others do.
    Such a difference counts only if there is no call too many or too few.
    """
    first, *others = routes
    found = [place for other in others if (place := _out_of_step(first, other)) is not None]
    found = found or [p for other in others if (p := _difference(first, other, 0)) is not None]
    return min(found, default=None)


def _out_of_step(one: Sequence[Route], other: Sequence[Route]) -> int | None:
    # Two routes that face each other, and that only one side ever takes, are two such branches.
    ours, theirs = set(one), set(other)
    facing = reversed(list(zip(one, other, strict=False)))
    branches = {b: a for a, b in facing if a not in theirs and b not in ours}
    other = [branches.get(route, route) for route in other]
    steps = difflib.SequenceMatcher(None, one, other, autojunk=False).get_opcodes()
    for _, start, end, their_start, their_end in steps:
        if end - start != their_end - their_start:
            return _difference(one, other, start)
    return None


def _difference(one: Sequence[Route], other: Sequence[Route], start: int) -> int | None:
    pairs = enumerate(itertools.zip_longest(one, other))
    return next((place for place, (a, b) in pairs if place >= start and a != b), None)


def last_calls(
    recent: Mapping[int, Sequence[Operation]],
    awaited: Sequence[Operation],
    narrator: Narrator,
    waiting: Collection[int] = (),
) -> str:
    """The calls that led up to the most telling of those awaited. Empty if that tells nothing.

    The `waiting` ranks have not got to their end, so a call of theirs may only be late.
    """
    firsts: dict[str, Operation] = {}
    for call in awaited:
        firsts.setdefault(call.lane, call)
    tables = [_lead_up(recent, at, waiting, narrator) for at in firsts.values()]
    tables.append(_across_lanes(recent, list(firsts.values()), narrator))
    return max(tables, key=lambda table: (table[0], bool(table[1])), default=(0, ""))[1]


def _across_lanes(
    recent: Mapping[int, Sequence[Operation]], awaited: Sequence[Operation], narrator: Narrator
) -> tuple[int, str]:
    """For a collective and a transfer of one group, which wait for each other."""
    groups = {lanes.group_of(call.lane) for call in awaited}
    if len(groups) != 1 or len({call.peer is None for call in awaited}) < 2:
        return 0, ""
    own = {
        rank: [route_of(call) for call in calls if lanes.group_of(call.lane) in groups]
        for rank, calls in recent.items()
        if any(rank in call.members for call in awaited)
    }
    routes = {rank: tuple(made[-_LAST_CALLS:]) for rank, made in own.items()}
    title = f"last calls in {awaited[0].group}, oldest first:"
    table = _table(title, routes, range(_LAST_CALLS), None, None, narrator)
    return 2 * bool(table), table


def _lead_up(
    recent: Mapping[int, Sequence[Operation]],
    at: Operation,
    waiting: Collection[int],
    narrator: Narrator,
) -> tuple[int, str]:
    """How much it tells, and the table of all who should take part in `at`."""
    members = [rank for rank in recent if rank in at.members or at.peer == lanes.ANY_SOURCE]
    if at.peer is not None or lanes.is_creation(at.lane) or not at.number:
        routes = {
            r: tuple(route_of(c) for c in recent[r][-_LAST_CALLS:] if c.number) for r in members
        }
        title = "last calls, oldest first:"
        return 0, _table(title, routes, range(_LAST_CALLS), None, None, narrator)
    numbered = {r: {c.number: c for c in recent[r] if c.lane == at.lane} for r in members}
    # A rank's record may not reach as far back as its peers'.
    first = max((min(calls) for calls in numbered.values() if calls), default=1)
    routes = {
        rank: tuple(route_of(calls[number]) for number in sorted(calls) if number >= first)
        for rank, calls in numbered.items()
    }
    if not routes:
        return 0, ""
    parted = first_difference(list(dict.fromkeys(routes.values())))
    last = max(at.number - first, parted or 0)
    places = {*range(last - _LAST_CALLS + 1, last + 1)}
    places |= set() if parted is None else {parted - 1, parted}
    shown = sorted(place for place in places if place >= 0)
    # Where a rank only fails to come, the cause is likely to lie in another group.
    ways = {own[parted] for own in routes.values() if parted is not None and parted < len(own)}
    is_stray = len(ways) == 1 and not any(
        route_of(call) in ways
        for rank, calls in recent.items()
        for call in calls
        if len(routes.get(rank, ())) <= (parted or 0)
    )
    is_held_up = any(len(own) <= (parted or 0) for rank, own in routes.items() if rank in waiting)
    arrow = None if is_held_up and len(ways) < 2 and not is_stray else parted
    table = _table(f"last calls in {at.group}:", routes, shown, first, arrow, narrator)
    return bool(table) * (1 + (arrow is not None) + (len(ways) > 1)), table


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
    lines = [["", *map(name_ranks, columns.values()), ""]]
    for before, (place, *calls) in zip([rows[0][0], *(row[0] for row in rows)], rows, strict=False):
        if place > before + 1:
            lines.append(["...", *[""] * (len(columns) + 1)])
        made = [route for route in calls if route]
        depth = _shared_depth(made)
        cells = [
            _cell(route, depth or _wrapper_depth(route, every), narrator) if route else "-"
            for route in calls
        ]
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


def _wrapper_depth(route: Route, every: Sequence[Route]) -> int:
    """The frames that all calls from its line share are those of a wrapper."""
    return _shared_depth([other for other in every if other[2][:1] == route[2][:1]])


def _cell(route: Route, depth: int, narrator: Narrator) -> str:
    name, module, callers = route
    if module:
        return f"{name} for {name_module(module)}"
    if not callers:
        return name
    frame = Frame(*callers[min(depth, len(callers) - 1)])
    return f"{name} in {frame.function}, {narrator.place(frame)}"
