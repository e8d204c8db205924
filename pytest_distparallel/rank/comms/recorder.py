"""Describes this rank's calls to the blocks of `world.record()`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pytest_distparallel.internals import of_torch, of_torch_python_groups
from pytest_distparallel.internals.originals import functools
from pytest_distparallel.internals.torch_originals import dist, torch
from pytest_distparallel.rank.comms.buffers import buffers_of
from pytest_distparallel.rank.comms.callers import users_line
from pytest_distparallel.rank.comms.describing import describe_group
from pytest_distparallel.tools import recording


@contextlib.contextmanager
def watching(is_tracked: bool) -> Iterator[None]:
    """Patches what the tracker does not see: with the checks off, that is everything."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(of_torch_python_groups.intercepting(_observe_method))
        if not is_tracked:
            library = patches.enter_context(of_torch.passing_library("c10d"))
            for operator, names in of_torch.look_up_operators().items():
                observer = functools.partial(observe, of_torch.OPERATORS[operator][0], names)
                of_torch.intercept_operator("c10d", operator, observer, library)
        yield


def observe(name: str, names: list[str], proceed: Callable[[], Any], values: Sequence[Any]) -> Any:
    """Run one of the dispatcher's operators, and note it if the backend accepts it."""
    __tracebackhide__ = True
    result = proceed()
    if recording.is_recording():
        given = dict(zip(names, values, strict=False))
        group = dist.ProcessGroup.unbox(given["process_group"])
        _note(name, group, values, given.get("root_rank"), given.get("dst", given.get("src")))
    return result


def _observe_method(
    name: str, proceed: Callable[[], Any], group: Any, values: Sequence[Any]
) -> Any:
    __tracebackhide__ = True
    # The group may build one collective from others.
    with recording.unrecorded():
        result = proceed()
    if recording.is_recording():
        root = getattr(values[-1], "rootRank", None) if values else None
        # Tensors, a peer and a tag. A receive from any source names no peer.
        peer = values[1] if name in ("send", "recv") and len(values) > 2 else None
        _note(name, group, values or [[]], root, peer)
    return result


def _note(
    name: str, process_group: Any, values: Sequence[Any], root: int | None, peer: int | None
) -> None:
    with of_torch.unobserved():
        buffers = buffers_of(name, values, root == process_group.rank())
        group, tensors = describe_group(process_group), buffers.inputs or buffers.outputs
        if group is None or (tensors and tensors[0].is_meta):
            return
        flat, site = (sum(map(torch.numel, tensors)),) if tensors else (), users_line()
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
