"""Describes this rank's calls to the blocks of `world.record()`."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pytest_distparallel.comms import operators
from pytest_distparallel.comms.callers import users_line
from pytest_distparallel.comms.describe import WITH_TWO_BUFFERS, buffers_of, describe_group
from pytest_distparallel.comms.operators import OPERATORS, Operator
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.originals import functools
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.tools import record

_PYTHON_GROUPS = Patch(
    Where.RANK,
    "Inside `world.record()`, the methods of process groups written in Python",
    "Their calls pass no operator",
)


@contextlib.contextmanager
def watching(is_tracked: bool) -> Iterator[None]:
    """Patches what the tracker does not see: with the checks off, that is everything."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(intercepting(_observe_method))
        if not is_tracked:
            library = patches.enter_context(operators.passing_library("c10d"))
            for operator in operators.c10d_operators():
                observer = functools.partial(observe, operator)
                operators.intercept_operator(operator.name, observer, library=library)
        yield


def observe(operator: Operator, proceed: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
    """Run one of the dispatcher's operators, and note it if the backend accepts it."""
    __tracebackhide__ = True
    if operator.kind is None:
        say_that_it_is_unknown(operator)
        return proceed()
    result = proceed()
    if record.is_recording():
        _note(operator, dist.ProcessGroup.unbox(arguments[operator.group]), arguments)
    return result


def say_that_it_is_unknown(operator: Operator) -> None:
    # Not before, as a watched script has no other need of it.
    import pytest

    text = (
        f"distparallel does not know the operator c10d::{operator.name}, so this test's "
        "communication is not checked or recorded whole, and a hang lasts until the deadline; "
        "if it is torch's own, upgrade pytest-distparallel"
    )
    site = users_line() or Frame("distparallel", 0, "")
    warnings.warn_explicit(text, pytest.PytestWarning, site.file, site.line)


def _observe_method(
    kind: str, proceed: Callable[[], Any], group: Any, values: Sequence[Any]
) -> Any:
    __tracebackhide__ = True
    # The group may build one collective from others.
    with record.unrecorded():
        result = proceed()
    if record.is_recording():
        root = getattr(values[-1], "rootRank", None) if values else None
        # Tensors, a peer and a tag. A receive from any source names no peer.
        peer = values[1] if kind in ("send", "recv") and len(values) > 2 else None
        padded: list[Any] = [*values, [], []]
        operator = Operator(kind, kind, in_place=["first"])
        if kind in WITH_TWO_BUFFERS:
            operator = Operator(kind, kind, outputs=["first"], inputs=["second"])
        _note(
            operator,
            group,
            {"first": padded[0], "second": padded[1], "root_rank": root, "dst": peer},
        )
    return result


def _note(operator: Operator, process_group: Any, arguments: Mapping[str, Any]) -> None:
    assert operator.kind is not None
    peer = arguments.get("dst", arguments.get("src"))
    with private_torch.unobserved():
        buffers = buffers_of(operator, arguments, process_group.rank())
        group, tensors = describe_group(process_group), buffers.inputs or buffers.outputs
        if group is None or (tensors and tensors[0].is_meta):
            return
        flat, site = (sum(map(torch.numel, tensors)),) if tensors else (), users_line()
        call = record.RecordedCall(
            op=operator.kind,
            ranks=tuple(group.members),
            peer=None if peer is None else group.members[peer],
            dtype=tensors[0].dtype if tensors else None,
            shape=tuple(tensors[0].shape) if len(tensors) == 1 else flat,
            nbytes=buffers.nbytes,
            site=f"{site.file}:{site.line}" if site else "",
        )
    record.add(call)


# Each method's name, but for its underscores, begins with one of these.
_KINDS = sorted({name for name, _ in OPERATORS.values()}, key=len, reverse=True)


@contextlib.contextmanager
def intercepting(
    observer: Callable[[str, Callable[[], Any], Any, tuple[Any, ...]], Any],
) -> Iterator[None]:
    """Call `observer(kind, proceed, group, arguments)` in place of each collective or transfer."""
    with contextlib.ExitStack() as patches:
        for owner in set(_subclasses(dist.ProcessGroup)):
            for name, method in list(vars(owner).items()):
                bare = name.replace("_", "")
                kind = next((k for k in _KINDS if bare.startswith(k.replace("_", ""))), None)
                if kind and inspect.isfunction(method) and hasattr(dist.ProcessGroup, name):
                    observed = _observed(method, functools.partial(observer, kind))
                    patches.enter_context(_PYTHON_GROUPS.set(owner, name, observed))
        yield


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = kind.__subclasses__()
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _observed(method: Callable[..., Any], observer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def observed(group: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        proceed = functools.partial(method, group, *arguments, **keywords)
        return observer(proceed, group, (*arguments, *keywords.values()))

    return observed
