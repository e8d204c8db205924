"""The variables and switches that each test starts from, and the way back to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pytest_distparallel.compat import private_python
from pytest_distparallel.rank.switches import Switch

_UNREADABLE = object()

# Switches by their name, and environment variables by theirs in bytes. None stands for unset.
State = dict[Any, Any]


def read_state(switches: Iterable[Switch]) -> State:
    state: State = private_python.variables()
    state.pop(b"PYTEST_CURRENT_TEST", None)
    for switch in switches:
        state[switch.name] = value_of(switch.read)
    return state


def changes_between(before: State, after: State) -> State:
    if before == after:
        return {}
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


class Baseline:
    """The state that the rank began with, as changed by what outlasts a test."""

    def __init__(self, switches: Sequence[Switch]) -> None:
        self._switches = switches
        self._initial = self.state = read_state(switches)
        self._kept: dict[object, State] = {}

    def keep(self, owner: object, changes: State) -> None:
        """Let these changes stay until their owner is dropped."""
        if changes:
            self._kept[owner] = changes
            self._update()

    def drop(self, owner: object) -> None:
        if self._kept.pop(owner, None):
            self._update()

    def _update(self) -> None:
        state = dict(self._initial)
        for changes in list(self._kept.values()):
            state.update(changes)
        self.state = state

    def restore(self) -> str | None:
        """Go back to it, or say what cannot be put back."""
        wanted = self.state
        differences = changes_between(read_state(self._switches), wanted)
        if not differences:
            return None
        for name, value in differences.items():
            if isinstance(name, bytes):
                private_python.set_variable(name, value)
        return write_switches([(switch, wanted[switch.name]) for switch in self._switches])


def write_switches(wanted: Sequence[tuple[Switch, object]]) -> str | None:
    """Give each its value, or say which cannot have it."""
    # Each is read again, since writing one can change another.
    for switch, value in wanted:
        if switch.write and value_of(switch.read) != value:
            value_of(switch.write, value)
    stuck = (switch.name for switch, value in wanted if value_of(switch.read) != value)
    return next((f"{name} cannot be put back" for name in stuck), None)


def value_of(function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except Exception:
        # torch refuses some precision flags once the old and the new kind are mixed.
        return _UNREADABLE
