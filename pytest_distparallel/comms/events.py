"""The one stream of events about a rank's calls. The tracker emits them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_distparallel.comms.describe import Buffers, Group
    from pytest_distparallel.comms.ledger import Call
    from pytest_distparallel.protocol.calls import Operation


class Listener:
    """Override the events that you need. Those of a call come on the thread that makes it."""

    def install(self) -> None:
        """Once, unless the checks are off."""

    def work_began(self, allow: Collection[str]) -> None:
        """For each of the controller's orders. `allow` has the rules that are turned off."""

    def call_described(self, group: Group, fields: Mapping[str, Any]) -> None:
        """`fields` are those of its `Operation`, which has no number yet."""

    def call_recorded(self, call: Call, buffers: Buffers) -> None:
        """The backend has yet to get it."""

    def call_launched(self, call: Call, buffers: Buffers) -> None: ...

    def peers_freed(self, by: Operation) -> None:
        """A call, a whole batch, a new group or a store's key needs no more from this thread."""

    def timeout_given(self, seconds: float | None) -> None:
        """To a wait, a store or a new group. A call has its own."""

    def calls_awaited(self, calls: Sequence[Call]) -> None:
        """The test is about to wait for them, or has learnt that they are complete."""

    def calls_polled(self, calls: Sequence[Call]) -> None:
        """The test has asked, and they are not complete."""

    def device_awaited(self) -> None:
        """The test has waited for the whole device."""

    def work_ended(self, is_clean: bool) -> None:
        """`is_clean` unless it failed, was skipped or had a wait break off."""


class Events(Listener):
    """Passes each event to the listeners that override it, in their order."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        for event, unheard in vars(Listener).items():
            if not event.startswith("_"):
                hearing = (each for each in listeners if getattr(type(each), event) is not unheard)
                if methods := [getattr(each, event) for each in hearing]:
                    setattr(self, event, _to_all(methods) if methods[1:] else methods[0])


def _to_all(methods: Sequence[Callable[..., None]]) -> Callable[..., None]:
    def emit(*arguments: object) -> None:
        for method in methods:
            method(*arguments)

    return emit
