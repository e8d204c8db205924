"""The one registry of patches: every change to another library is declared, made and undone here.

A feature declares a `Patch` beside its code, and `ci/patches.py` makes the manual's list of them.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

_ABSENT = object()


class Where(Enum):
    PYTEST = "In the pytest process"
    RANK = "On every rank"
    CHECKS = "On a rank or in a watched process, unless the checks are off"
    WATCHING = "In any process that may be watched"
    ADOPTION = "With `--dist-adopt` or `--dist-all`"
    LIBRARIES = "On a rank that uses another tool"
    PARITY = "While a parity reference runs"
    SIM = "With a simulated device"
    POSING = "With `sim:cuda` or `sim:xpu`, in every process"


@dataclass(frozen=True)
class Patch:
    """One row of the manual's list."""

    where: Where
    what: str
    why: str

    def __post_init__(self) -> None:
        DECLARED.append(self)

    def set(self, owner: object, name: str, value: object) -> Undo:
        """An attribute. If another library has since wrapped or replaced ours, theirs stays."""
        before = _own_attribute(owner, name)
        setattr(owner, name, value)

        def put_back() -> None:
            if _own_attribute(owner, name) is not value:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        return self.undone_by(put_back)

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> Undo:
        before = mapping.get(key, _ABSENT)
        mapping[key] = value

        def put_back() -> None:
            if before is not _ABSENT:
                mapping[key] = before
            elif key in mapping:
                del mapping[key]

        return self.undone_by(put_back)

    def undone_by(self, put_back: Callable[[], object]) -> Undo:
        """For a change that is made in some other way, such as a kernel or a signal handler."""
        undo = Undo(put_back, self.where)
        _in_force[undo] = None
        return undo


@dataclass(eq=False)
class Undo:
    """Call it, or use it as a context. Only the first time counts."""

    _put_back: Callable[[], object]
    where: Where

    def __call__(self) -> None:
        if _in_force.pop(self, _ABSENT) is not _ABSENT:
            self._put_back()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self()


DECLARED: list[Patch] = []
_in_force: dict[Undo, None] = {}


def in_force() -> list[Undo]:
    """The latest first, which is the order in which to undo them."""
    return list(_in_force)[::-1]


def undo_all(where: Where) -> None:
    for undo in in_force():
        if undo.where is where:
            undo()


def _own_attribute(owner: object, name: str) -> object:
    """As it is stored: not bound, and not inherited."""
    of_its_type = (vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind))
    if hasattr(next(of_its_type, None), "__set__"):
        return getattr(owner, name)
    return vars(owner).get(name, _ABSENT)
