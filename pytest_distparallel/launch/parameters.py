"""Tells parametrized cases apart by their values, since an id such as `dtype0` is only a place.

A set gives its members in another order in each process.
"""

from __future__ import annotations

import inspect
import re
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

import pytest

from pytest_distparallel.compat import of_start_up
from pytest_distparallel.protocol.specs import Case, Family

_METAFUNCS = pytest.StashKey[dict[str, pytest.Metafunc]]()


def remember(metafunc: pytest.Metafunc) -> None:
    metafunc.config.stash.setdefault(_METAFUNCS, {})[name_of(metafunc.definition)] = metafunc


def name_of(node: pytest.Item) -> str:
    """Of the function that a test is a case of."""
    parent = node.parent.nodeid if node.parent else ""
    return f"{node.path}|{parent}|{getattr(node, 'originalname', node.name)}"


def families(config: pytest.Config, items: Iterable[pytest.Item]) -> dict[str, Family]:
    """Runs the values' own `__repr__`, so a process that is yet to fork must not call this."""
    metafuncs = config.stash.get(_METAFUNCS, {})
    names = {name_of(item) for item in items if hasattr(item, "callspec")}
    return {name: family_of(metafuncs[name]) for name in names & metafuncs.keys()}


def family_of(metafunc: pytest.Metafunc) -> Family:
    cases = of_start_up.cases_of(metafunc)
    # Stacked marks repeat each value many times.
    values = {id(value): value for case in cases for value in case.params.values()}
    sums = {key: checksum(show(value)) for key, value in values.items()}
    return [(case.id, {n: sums[id(value)] for n, value in case.params.items()}) for case in cases]


def sources(wanted: Family, own: Family) -> list[int]:
    """For each of our ids, which of our cases has the values that `wanted` gives to that id.

    An argument whose values are others here, as they depend on the rank or on chance, has no say.
    """
    unchanged = list(range(len(own)))
    if not own or Counter(name for name, _ in wanted) != Counter(name for name, _ in own):
        return unchanged

    def tally(family: Family, arguments: Sequence[str]) -> Counter[object]:
        return Counter(values_of(case, arguments) for _, case in family)

    def values_of(case: Case, arguments: Sequence[str]) -> object:
        return tuple(map(case.get, arguments))

    alike = [name for name in own[0][1] if tally(wanted, [name]) == tally(own, [name])]
    if tally(wanted, alike) != tally(own, alike):
        return unchanged
    wanted_by_id: dict[str, deque[object]] = defaultdict(deque)
    for name, case in wanted:
        wanted_by_id[name].append(values_of(case, alike))
    holders: dict[object, deque[int]] = defaultdict(deque)
    for index, (_, case) in enumerate(own):
        holders[values_of(case, alike)].append(index)
    return [holders[wanted_by_id[name].popleft()].popleft() for name, _ in own]


def differ_in_numbering(first: str, second: str) -> bool:
    """Whether two ids say the same, but for the places of their values in a list."""
    return re.sub(r"\d+", "", first) == re.sub(r"\d+", "", second)


def checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def show(value: object) -> str:
    """Like `repr`, but the same in every process."""
    try:
        text = _show(value, depth=4)
    except Exception:
        text = type(value).__name__
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _show(value: Any, depth: int) -> str:
    def each(members: Iterable[object]) -> list[str]:
        return [_show(member, depth - 1) for member in members]

    kind = type(value)
    if depth and kind in (set, frozenset):
        return f"{{{', '.join(sorted(each(value)))}}}"
    if depth and kind is dict:
        return f"{{{', '.join(sorted(map(': '.join, map(each, value.items()))))}}}"
    if depth and kind is list:
        return f"[{', '.join(each(value))}]"
    if depth and kind is tuple:
        return f"({', '.join(each(value))}{',' * (len(value) == 1)})"
    if depth and kind is FunctionType and (value.__closure__ or value.__defaults__):
        held = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__
        return f"{_show(value, 0)} with {_show(held, depth - 1)}"
    if kind is FunctionType and value.__name__ == "<lambda>":
        code = value.__code__
        body = checksum(repr((code.co_code, code.co_names, list(map(show, code.co_consts)))))
        return f"<lambda {body:x} on line {code.co_firstlineno}>"
    if depth and kind.__repr__ is object.__repr__:
        slots = [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor)]
        state = getattr(value, "__dict__", {}) | {n: getattr(value, n, None) for n in slots}
        return f"{kind.__name__}({_show(state, depth - 1)})"
    return repr(value)
