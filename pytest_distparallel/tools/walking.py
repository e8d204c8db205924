"""Walks a nested value. It needs no torch, as the pytest process uses it too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Opener = Callable[[Any, str], Mapping[str, object] | None]
"""Given a value and its path: its children by their paths, or None if it is a leaf."""


class Node(NamedTuple):
    path: str
    value: Any
    children: Mapping[str, object] | None = None
    is_cycle: bool = False
    """It holds itself, and is not opened again."""


def walk(value: object, path: str, open_: Opener, within: tuple[int, ...] = ()) -> Iterator[Node]:
    """Every value in the nest, each container after what it holds."""
    if id(value) in within:
        yield Node(path, value, {}, is_cycle=True)
        return
    children = open_(value, path)
    for place, child in (children or {}).items():
        yield from walk(child, place, open_, (*within, id(value)))
    yield Node(path, value, children)
