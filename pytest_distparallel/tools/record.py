"""What `world.record()` gives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_distparallel.wording import count

if TYPE_CHECKING:
    import torch


_is_own_traffic = ContextVar("is_own_traffic", default=False)
_open_blocks: dict[int, RecordedCalls] = {}
_watches: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
_open_watches = contextlib.ExitStack()


@dataclass(frozen=True)
class RecordedCall:
    """One collective, send or receive. Ranks are numbered as in the whole world."""

    op: str
    # The members of its group.
    ranks: tuple[int, ...]
    # None for a collective, and for a receive from any rank.
    peer: int | None
    # Of its input, or else of the buffer that it fills. Several tensors count as one flat one.
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    nbytes: int
    # The user's line, as "file:line".
    site: str

    def __str__(self) -> str:
        """With no line, and no members: those change with an edit, or from rank to rank."""
        partners = f"among {count(len(self.ranks), 'rank')}"
        if self.op in ("send", "recv"):
            peer = "any rank" if self.peer is None else f"rank {self.peer}"
            partners = f"{'to' if self.op == 'send' else 'from'} {peer}"
        if self.dtype is None:
            return f"{self.op} {partners}"
        data = f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"
        return f"{self.op} {data} {partners}, {count(self.nbytes, 'byte')}"


class RecordedCalls(list[RecordedCall]):
    def __str__(self) -> str:
        return "\n".join(map(str, self))


def watch_with(watch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """On a rank: give the context that must be open for its calls to be added."""
    _watches.append(watch)


@contextlib.contextmanager
def recording() -> Iterator[RecordedCalls]:
    if not _open_blocks:
        for watch in _watches:
            _open_watches.enter_context(watch())
    calls = RecordedCalls()
    _open_blocks[id(calls)] = calls
    try:
        yield calls
    finally:
        del _open_blocks[id(calls)]
        if not _open_blocks:
            _open_watches.close()


def is_recording() -> bool:
    return bool(_open_blocks) and not _is_own_traffic.get()


def add(call: RecordedCall) -> None:
    for calls in list(_open_blocks.values()):
        calls.append(call)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For the checks' own communication, which is not that of the code under test."""
    token = _is_own_traffic.set(True)
    try:
        yield
    finally:
        _is_own_traffic.reset(token)
