"""Keeps a rank that collected for itself from running a test with another case's parameters."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence

import pytest

from pytest_distparallel.compat import of_start_up
from pytest_distparallel.launch import parameters
from pytest_distparallel.protocol.keys import key_of
from pytest_distparallel.protocol.messages import Parameters
from pytest_distparallel.rank.link import Link


class ControllersOrder:
    """A pytest plugin that gives each id the values that it has in the controller."""

    def __init__(self, wanted: Mapping[str, parameters.Family]) -> None:
        self._wanted = wanted
        self._misplaced: dict[tuple[str, str], str] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        yield
        name = parameters.name_of(metafunc.definition)
        if name not in self._wanted:
            return
        own = parameters.family_of(metafunc)
        sources = parameters.sources(self._wanted[name], own)
        moves = [(own[place][0], own[source][0]) for place, source in enumerate(sources)]
        if all(parameters.differ_in_numbering(*move) for move in moves):
            of_start_up.exchange_ids(metafunc, sources)
        else:
            # Ids that the user chose, such as "own" and "peer", may be meant to follow the rank.
            self._misplaced |= {(name, here): there for here, there in moves if here != there}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        case = getattr(item, "callspec", None)
        if case and (other := self._misplaced.get((parameters.name_of(item), case.id))):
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
            name: parameters.checksum(repr(sorted(list(case.values()) for _, case in family)))
            for name, family in parameters.families(config, items).items()
        }
        self._messages = {}
        for item in items:
            if (family := siblings.get(parameters.name_of(item))) is not None:
                shown = _shown(item)
                self._messages[item] = Parameters(parameters.checksum(shown), family, shown[:200])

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
    return {key: parameters.checksum(text) for key, text in shown.items()}


def _shown(item: pytest.Item) -> str:
    values = item.callspec.params  # type: ignore[attr-defined]
    return ", ".join(f"{name}={parameters.show(value)}" for name, value in values.items())
