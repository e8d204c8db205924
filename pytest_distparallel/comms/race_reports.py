"""Tells the controller of each race at once, so that it outlives the rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection

from pytest_distparallel.protocol.calls import Race

_MOST_OF_A_RULE = 4


class Races:
    def __init__(self, send: Callable[[Race], None]) -> None:
        self._send = send
        self.begin(())

    def begin(self, allow: Collection[str]) -> None:
        self._allow = allow
        self._calls: set[int] = set()
        self._places: set[object] = set()
        self._told: Counter[str] = Counter()

    def tell(self, race: Race) -> None:
        """The first of each call, and of each rule at a line that launches; the rest follow."""
        call, place = race.operation.issued, (race.rule, race.operation.site)
        if race.rule in self._allow or call in self._calls:
            return
        self._calls.add(call)
        if place not in self._places and self._told[race.rule] < _MOST_OF_A_RULE:
            self._places.add(place)
            self._told[race.rule] += 1
            self._send(race)
