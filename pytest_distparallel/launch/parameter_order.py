"""Keeps a rank that collected for itself from running a test with another case's parameters.

A set gives its members in another order in each process, and an id such as `dtype0` is only a
place. So cases are told apart by their values.
"""

from __future__ import annotations

import inspect
import itertools
import re
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.protocol import keys
from pytest_distparallel.protocol.keys import FUNCTIONS, function_key, key_of
from pytest_distparallel.protocol.messages import Parameters
from pytest_distparallel.protocol.specs import Case, Family
from pytest_distparallel.rank.link import Link
from pytest_distparallel.tools.walking import Node, walk

_DEEPEST = 4


class ControllersOrder:
    """A pytest plugin that gives each id the values that it has in the controller."""

    def __init__(self, wanted: Mapping[str, Family]) -> None:
        self._wanted = wanted
        self._misplaced: dict[tuple[str, str], str] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        yield
        name = keys.function_key(metafunc.definition)
        if name not in self._wanted:
            return
        own = family_of(metafunc)
        sources = sources_of(self._wanted[name], own)
        moves = [(own[place][0], own[source][0]) for place, source in enumerate(sources)]
        if all(differ_in_numbering(*move) for move in moves):
            private_pytest.exchange_ids(metafunc, sources)
        else:
            # Ids that the user chose, such as "own" and "peer", may be meant to follow the rank.
            self._misplaced |= {(name, here): there for here, there in moves if here != there}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        case = getattr(item, "callspec", None)
        if case and (other := self._misplaced.get((keys.function_key(item), case.id))):
            pytest.fail(
                "this rank and the pytest process hold the test's parameters in different orders: "
                f"here [{case.id}] got {_shown(item)}, and the values that were collected for it "
                f"went to [{other}]; parametrize over a list that is the same in every process",
                pytrace=False,
            )


class OrderAnnouncer:
    """A pytest plugin that lets the controller compare the ranks' orders with one another.

    That is the only check on values which the controller lacks, such as those drawn at random.
    """

    def __init__(self, config: pytest.Config, items: Sequence[pytest.Item]) -> None:
        siblings = {
            name: checksum(repr(sorted(list(case.values()) for _, case in family)))
            for name, family in families(config, items).items()
        }
        self._messages = {}
        for item in items:
            if (family := siblings.get(keys.function_key(item))) is not None:
                shown = _shown(item)
                self._messages[item] = Parameters(checksum(shown), family, shown[:200])

    def announce_to(self, config: pytest.Config, link: Link) -> None:
        self._link = link
        config.pluginmanager.register(self)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if message := self._messages.get(item):
            self._link.send(message)


def checksums(items: Iterable[pytest.Item]) -> dict[str, int]:
    """Of each test's parameters, by its key."""
    shown = {key_of(item): _shown(item) if hasattr(item, "callspec") else "" for item in items}
    return {key: checksum(text) for key, text in shown.items()}


def _shown(item: pytest.Item) -> str:
    values = item.callspec.params  # type: ignore[attr-defined]
    return ", ".join(f"{name}={show(value)}" for name, value in values.items())


def families(config: pytest.Config, items: Iterable[pytest.Item]) -> dict[str, Family]:
    """Runs the values' own `__repr__`, so a process that is yet to fork must not call this."""
    metafuncs = config.stash.get(FUNCTIONS, {})
    names = {function_key(item) for item in items if hasattr(item, "callspec")}
    return {name: family_of(metafuncs[name]) for name in names & metafuncs.keys()}


def family_of(metafunc: pytest.Metafunc) -> Family:
    cases = private_pytest.cases_of(metafunc)
    # Stacked marks repeat each value many times.
    values = {id(value): value for case in cases for value in case.params.values()}
    sums = {key: checksum(show(value)) for key, value in values.items()}
    return [(case.id, {n: sums[id(value)] for n, value in case.params.items()}) for case in cases]


def sources_of(wanted: Family, own: Family) -> list[int]:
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
    texts: dict[str, str] = {}
    try:
        for node in walk(value, "", _open):
            texts[node.path] = _text(node, [texts[path] for path in node.children or ()])
    except Exception:
        return type(value).__name__
    return re.sub(r" at 0x[0-9a-f]+", "", texts[""])


def _open(value: Any, path: str) -> dict[str, object] | None:
    """Only what `repr` would show in another order, or not at all."""
    kind = type(value)
    if path.count("/") >= _DEEPEST:
        return None
    if kind in (set, frozenset, list, tuple):
        members = value
    elif kind is dict:
        members = itertools.chain.from_iterable(value.items())
    elif kind is FunctionType and (value.__closure__ or value.__defaults__):
        members = [([cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__)]
    elif kind.__repr__ is object.__repr__:
        # As it is stored. Asking a sequence or a mapping for its items would run its code.
        slots = [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor)]
        members = [getattr(value, "__dict__", {}) | {n: getattr(value, n, None) for n in slots}]
    else:
        return None
    return {f"{path}/{place}": member for place, member in enumerate(members)}


def _text(node: Node, inner: Sequence[str]) -> str:
    value, kind = node.value, type(node.value)
    if node.is_cycle:
        return "..."
    if kind is FunctionType:
        return " with ".join([_name_function(value), *inner])
    if node.children is None:
        return repr(value)
    if kind is dict:
        inner = [f"{key}: {held}" for key, held in zip(inner[::2], inner[1::2], strict=True)]
    if kind in (set, frozenset, dict):
        return f"{{{', '.join(sorted(inner))}}}"
    if kind is list:
        return f"[{', '.join(inner)}]"
    if kind is tuple:
        return f"({', '.join(inner)}{',' * (len(inner) == 1)})"
    return f"{kind.__name__}({inner[0]})"


def _name_function(function: FunctionType) -> str:
    if function.__name__ != "<lambda>":
        return repr(function)
    code = function.__code__
    body = checksum(repr((code.co_code, code.co_names, list(map(show, code.co_consts)))))
    return f"<lambda {body:x} on line {code.co_firstlineno}>"
