"""Tells the controller of each finding at once, so that it outlives the rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection

from pytest_distparallel.comms.events import Listener
from pytest_distparallel.protocol.calls import Race
from pytest_distparallel.protocol.messages import Finding
from pytest_distparallel.protocol.streams import LeftDevice, OtherDevice, StreamRace

_MOST_OF_A_RULE = 4
_MOST_CALLS = 1 << 14


class RaceReports(Listener):
    def __init__(self, send: Callable[[Finding], None]) -> None:
        self._send = send
        self.work_began(())

    def work_began(self, allow: Collection[str]) -> None:
        self._allow = allow
        self._calls: set[int] = set()
        self._places: set[object] = set()
        self._told: Counter[str] = Counter()

    def tell(self, found: Finding) -> None:
        """The first of each call, and of each rule at its lines; the rest follow from those."""
        match found:
            case Race(rule=rule, operation=call):
                if rule not in self._allow and call.issued not in self._calls:
                    if len(self._calls) == _MOST_CALLS:
                        self._calls.clear()
                    self._calls.add(call.issued)
                    self._tell_once(found, rule, call.site)
            case StreamRace(earlier=earlier, later=later):
                self._tell_once(found, found.rule, frozenset((earlier.site, later.site)))
            case OtherDevice(device=device):
                self._tell_once(found, f"other-device {device}", None)
            case LeftDevice():
                self._send(found)

    def _tell_once(self, found: Finding, rule: str, place: object) -> None:
        is_new = (rule, place) not in self._places and self._told[rule] < _MOST_OF_A_RULE
        if is_new and rule not in self._allow:
            self._places.add((rule, place))
            self._told[rule] += 1
            self._send(found)
