"""Makes whatever tests and plugins record fit into a message."""

from __future__ import annotations

import contextlib
from typing import Any

from pytest_distparallel.protocol.codec import collection

_DEEPEST = 50
# Python refuses to write more than some 4,300 digits.
_MOST_BITS = 10_000


class _Unfit(Exception):
    pass


def exact_or_text(value: object) -> Any:
    """So that `str` of it reads as it would have on the rank."""
    try:
        return _copy(value, (), is_strict=True)
    except _Unfit:
        return text_of(value)


def with_text_for_the_rest(value: object) -> Any:
    """Keeps the containers, whatever they hold."""
    return _copy(value, (), is_strict=False)


def text_of(value: object) -> str:
    with contextlib.suppress(Exception):
        return "".join(str(value))
    return f"<{type(value).__name__} that cannot be shown>"


def _copy(value: Any, outer: tuple[int, ...], is_strict: bool) -> Any:
    kind = type(value)
    if kind in (str, float, bool, type(None)) or (kind is int and value.bit_length() < _MOST_BITS):
        return value
    if issubclass(kind, float) and not outer:
        return float.__float__(value)
    if kind in (list, tuple, dict) and id(value) not in outer and len(outer) < _DEEPEST:
        members = list(value.items() if kind is dict else value)
        return collection(kind, [_copy(each, (*outer, id(value)), is_strict) for each in members])
    if is_strict:
        raise _Unfit
    return text_of(value)
