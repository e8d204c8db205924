"""The containers and objects that `assert_same` and parity look into."""

from __future__ import annotations

import dataclasses
import datetime
import inspect
import uuid
from collections.abc import Mapping, Sequence
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import NoneType
from typing import Any

import numpy
import torch

# Their repr says all, and says it alike in every process.
_PLAIN = (
    *(NoneType, Number, str, bytes, bytearray, range, slice, Enum, PurePath, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, torch.dtype, torch.device, numpy.dtype),
)


def plain_text(value: object) -> str | None:
    """All that there is to a value that holds no other, such as a number or a class."""
    if isinstance(value, numpy.generic) and not isinstance(item := value.item(), numpy.generic):
        value = item
    if type(value) in (float, complex):
        return repr(value + 0)  # type: ignore[operator]  # Makes -0.0 equal to 0.0.
    if isinstance(value, _PLAIN):
        return repr(value)
    return full_name(value) if inspect.isclass(value) or inspect.ismodule(value) else None


def full_name(value: Any) -> str:
    name = getattr(value, "__qualname__", value.__name__)
    return ".".join(filter(None, (getattr(value, "__module__", None), name)))


def items_of(value: Any) -> dict[Any, object] | None:
    """Of a mapping, a sequence, a named tuple or a dataclass."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, _PLAIN):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def attributes_of(value: Any) -> dict[str, object] | None:
    """Slots too. Of a container, only those that add something to its items."""
    slots = (vars(base).items() for base in type(value).__mro__ if "__slots__" in vars(base))
    names = [name for each in slots for name, slot in each if inspect.ismemberdescriptor(slot)]
    if not (names or hasattr(value, "__dict__")):
        return None
    found = {name: getattr(value, name, None) for name in names} | getattr(value, "__dict__", {})
    if (items := items_of(value)) is None:
        return found

    def is_extra(name: str) -> bool:
        # A container that is written in Python keeps its items in another.
        inner = items_of(found[name])
        is_store = inner and list(map(id, inner.values())) == list(map(id, items.values()))
        return not (name in items or name.startswith("_") or is_store)

    return {name: found[name] for name in filter(is_extra, found)}
