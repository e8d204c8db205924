"""Describes this rank's calls to the blocks of `world.record()`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pytest_distparallel.internals import of_torch
from pytest_distparallel.internals.originals import functools
from pytest_distparallel.internals.torch_originals import dist, torch
from pytest_distparallel.rank.comms.buffers import buffers_of
from pytest_distparallel.rank.comms.callers import users_line
from pytest_distparallel.rank.comms.describing import describe_group
from pytest_distparallel.tools import recording


def note_call(name: str, arguments: dict[str, Any]) -> None:
    """For a call that the backend has accepted. `arguments` are the operator's, in order."""
    if not recording.is_recording():
        return
    with of_torch.unobserved():
        process_group = dist.ProcessGroup.unbox(arguments["process_group"])
        is_root = arguments.get("root_rank") == process_group.rank()
        buffers = buffers_of(name, list(arguments.values()), is_root)
        group, tensors = describe_group(process_group), buffers.inputs or buffers.outputs
        if group is None or (tensors and tensors[0].is_meta):
            return
        flat = (sum(map(torch.numel, tensors)),) if tensors else ()
        peer, site = arguments.get("dst", arguments.get("src")), users_line()
        call = recording.RecordedCall(
            op=name,
            ranks=tuple(group.members),
            peer=None if peer is None else group.members[peer],
            dtype=tensors[0].dtype if tensors else None,
            shape=tuple(tensors[0].shape) if len(tensors) == 1 else flat,
            nbytes=buffers.nbytes,
            site=f"{site.file}:{site.line}" if site else "",
        )
    recording.add(call)


def note_after(name: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    result = proceed()
    note_call(name, arguments)
    return result


class PassingWatch:
    """Where the checks are off, torch is patched only while some block is recording."""

    def __init__(self) -> None:
        self._blocks = 0
        self._patches = contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if not self._blocks:
            library = self._patches.enter_context(of_torch.passing_library("c10d"))
            for operator, names in of_torch.look_up_operators().items():
                observer = functools.partial(_observe, of_torch.OPERATORS[operator][0], names)
                of_torch.intercept_operator("c10d", operator, observer, library)
        self._blocks += 1
        try:
            yield
        finally:
            self._blocks -= 1
            if not self._blocks:
                self._patches.close()


def _observe(
    name: str, names: list[str], proceed: Callable[[], Any], values: tuple[Any, ...]
) -> Any:
    __tracebackhide__ = True
    return note_after(name, dict(zip(names, values, strict=False)), proceed)
