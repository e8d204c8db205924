"""Tells the controller of each race at once, so that it outlives the rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection

from pytest_distparallel.wire.calls import Race

_MOST_OF_A_RULE = 4


class Races:
    def __init__(self, send: Callable[[Race], None]) -> None:
        self._send = send
        self.begin(())

    def begin(self, allow: Collection[str]) -> None:
        self._allow = allow
        self._sites: set[object] = set()
        self._told: Counter[str] = Counter()

    def tell(self, race: Race) -> None:
        """The first of each line that launches; the rest follow from it."""
        is_new = race.operation.site not in self._sites and self._told[race.rule] < _MOST_OF_A_RULE
        if is_new and race.rule not in self._allow:
            self._sites.add(race.operation.site)
            self._told[race.rule] += 1
            self._send(race)
