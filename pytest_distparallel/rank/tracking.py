"""Observes every collective, send and receive on this rank, whoever makes it.

All of them pass through the dispatcher's c10d operators: those of DTensor, of functional
collectives, of pipelining, and of C++ callers such as DDP's reducer.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from pytest_distparallel import lanes
from pytest_distparallel.frames import is_users
from pytest_distparallel.internals import of_torch
from pytest_distparallel.messages import Frame
from pytest_distparallel.rank.ledger import WINDOW, Call, Ledger
from pytest_distparallel.wording import name_ranks
from pytest_distparallel.world import World

# Operator: its public name, and the argument whose dtype and size all members must agree on.
OPERATORS: dict[str, tuple[str, int | None]] = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all", None),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("monitored_barrier", None),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}
_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


@dataclass(frozen=True)
class _Group:
    lane: str
    title: str
    members: Sequence[int]
    # The device types for which the backend tells transfers apart by their tag.
    tagged: frozenset[str]


class Tracker:
    def __init__(self, ledger: Ledger, world: World, asynchronous: bool) -> None:
        self._ledger, self._world, self._asynchronous = ledger, world, asynchronous
        self._groups: weakref.WeakKeyDictionary[Any, _Group | None] = weakref.WeakKeyDictionary()
        # Weak, so that a Work that the test drops dies as it would without us.
        self._works: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
        self._newest = threading.local()
        self._by_storage: dict[int, Call] = {}
        self._coalesced: list[Call] = []
        self._renumbered = False
        self._main_stream = self._current_stream()

    def install(self) -> None:
        for operator, (name, agreed) in OPERATORS.items():
            if names := of_torch.operator_arguments("c10d", operator):
                observer = functools.partial(self._launch, name, agreed, names)
                of_torch.intercept_operator("c10d", operator, observer)
        of_torch.intercept_operator("_c10d_functional", "wait_tensor", self._wait_for_tensor)
        of_torch.intercept_group_creation(self._create_group)
        wait = dist.Work.wait

        def observed_wait(work: dist.Work, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            timed = any((*arguments, *keywords.values()))
            return self._wait(work, timed, lambda: wait(work, *arguments, **keywords))

        of_torch.hide_from_compiler(observed_wait)
        dist.Work.wait = observed_wait  # type: ignore[method-assign,assignment]

    def forget(self) -> None:
        self._newest.work = None
        self._by_storage.clear()
        self._coalesced.clear()

    def drain_device(self) -> None:
        """Wait for the device, so that its errors and hangs are charged to the test at fault."""
        __tracebackhide__ = True
        if self._asynchronous:
            ledger = self._ledger
            pending = [*ledger.unwaited.values(), *(call for call, _ in ledger.queued)]
            ledger.block_on(pending, torch.get_device_module(self._world.device).synchronize)

    def _launch(
        self,
        name: str,
        agreed: int | None,
        names: list[str],
        proceed: Callable[[], Any],
        values: tuple[Any, ...],
    ) -> Any:
        __tracebackhide__ = True
        self._newest.work = None
        # Trailing arguments that have their default value are left out.
        arguments = dict(zip(names, values, strict=False))
        with of_torch.unobserved():
            call, from_cpp = self._record(name, agreed, arguments, values[agreed or 0])
        if call is None:
            return proceed()
        try:
            # The call itself can block: NCCL connects on first use.
            result = self._ledger.block_on([call], proceed)
        except BaseException:
            if name == "monitored_barrier":
                self._ledger.break_off(call)
            else:
                self._ledger.retract(call)
            raise
        self._follow(call, result, values[0], arguments.get("async_op", True), from_cpp)
        return result

    def _record(
        self, name: str, agreed: int | None, arguments: dict[str, Any], data: Any
    ) -> tuple[Call | None, bool]:
        """The call, unless it moves no real data or cannot be placed, and whether C++ made it."""
        process_group = dist.ProcessGroup.unbox(arguments["process_group"])
        tensors = list(_tensors_in(data))
        group = self._describe_group(process_group)
        if group is None or (tensors and tensors[0].is_meta):
            return None, False
        device_type = tensors[0].device.type if tensors else self._world.device.type
        timeout = arguments.get("timeout", -1)
        site, origins, from_cpp = _trace_caller()
        call = self._ledger.issue(
            self._describe_call(name, group, arguments, tensors, agreed) | {"site": site},
            timeout=functools.partial(_timeout, timeout, weakref.ref(process_group), device_type),
            streamed=self._asynchronous and device_type == self._world.device.type,
            origins=origins,
        )
        return call, from_cpp

    def _follow(
        self, call: Call, result: Any, outputs: Any, async_op: bool, from_cpp: bool
    ) -> None:
        """Arrange to recognise the wait for a call, in whichever way it comes."""
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else dist.Work.unbox(boxed)
        if work is not None:
            # Alive until the caller has it, so that the caller gets this very object.
            self._newest.work = work
            self._works[work] = call
        if boxed is None or (work is None and not async_op):
            self._settle(call)
        elif work is None:
            self._coalesced = [*self._coalesced[-WINDOW:], call]
        elif from_cpp and call.streamed:
            # DDP waits in C++, by the end of the backward pass.
            self._ledger.settle(call, holds_up_later_calls=False)
        if len(self._by_storage) > WINDOW:
            self._by_storage.clear()
        for tensor in _tensors_in(outputs):
            self._by_storage[_storage_of(tensor)] = call

    def _describe_group(self, group: dist.ProcessGroup) -> _Group | None:
        """None for a group whose members we cannot name."""
        if self._renumbered:
            return None
        if group not in self._groups:
            try:
                members, backend = dist.get_process_group_ranks(group), str(dist.get_backend(group))
            except (KeyError, ValueError):
                members, backend = [], "fake"
            title = "the default group"
            if group is not dist.group.WORLD:
                title = f"group {group.group_name[:8]} of {name_ranks(members)}"
                if group.group_desc != "undefined":
                    kind = group.group_desc.removeprefix("mesh_")
                    title = f"the {kind} group of {name_ranks(members)}"
            lane = lanes.group_lane(group.group_name, members)
            pairs = dist.get_backend_config(group).split(",") if members else []
            tagged = frozenset(pair.partition(":")[0] for pair in pairs if pair.endswith(":gloo"))
            described = _Group(lane, title, members, tagged)
            self._groups[group] = None if backend == "fake" else described
        return self._groups[group]

    def _describe_call(
        self,
        name: str,
        group: _Group,
        arguments: dict[str, Any],
        tensors: list[torch.Tensor],
        agreed: int | None,
    ) -> dict[str, Any]:
        data = _show(tensors) if agreed is not None else ""
        fields = {"name": name, "group": group.title, "lane": group.lane, "members": group.members}
        if name in ("send", "recv"):
            me, index = self._world.rank, arguments.get("dst", arguments.get("src"))
            peer = lanes.ANY_SOURCE if index is None else _member(group, index)
            tag = arguments["tag"] if tensors and tensors[0].device.type in group.tagged else 0
            ends = (me, peer) if name == "send" else (peer, me)
            return fields | {
                "lane": lanes.transfer_lane(group.lane, tag, *ends),
                "members": ends,
                "signature": str(sum(t.numel() * t.element_size() for t in tensors)),
                "data": data,
                "peer": peer,
                "tag": tag,
            }
        details = ""
        if "reduce_op" in arguments and (op := _reduce_op(arguments["reduce_op"])) != "SUM":
            details += f", {op}"
        if "root_rank" in arguments:
            details += f", root {_member(group, arguments['root_rank'])}"
        size = f"{tensors[0].dtype} {sum(t.numel() for t in tensors)}" if data else ""
        return fields | {"signature": f"{name} {size}{details}", "data": data + details}

    def _wait(self, work: dist.Work, timed: bool, proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        call = self._works.get(work)
        self._newest.work = None
        # A batch of transfers that the backend has coalesced comes back as one new Work.
        calls, self._coalesced = ([call], self._coalesced) if call else (self._coalesced, [])
        result = self._block(calls, timed, proceed)
        if call and call.operation.peer == lanes.ANY_SOURCE and self._works.pop(work, None):
            self._learn_source(call, work)
        return result

    def _wait_for_tensor(self, proceed: Callable[[], Any], values: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        self._newest.work = None
        call = self._by_storage.pop(_storage_of(values[0]), None)
        return self._block([call] if call else [], False, proceed)

    def _block(self, calls: list[Call], timed: bool, proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        try:
            result = self._ledger.block_on(None if timed else calls or None, proceed)
        except BaseException:
            self._ledger.break_off(calls[0] if calls else None)
            raise
        for call in calls:
            self._settle(call)
        return result

    def _settle(self, call: Call) -> None:
        # What a side stream waits for holds up neither the host nor the main stream.
        if not call.streamed or self._current_stream() == self._main_stream:
            self._ledger.settle(call)

    def _current_stream(self) -> object:
        if self._asynchronous and self._world.device.type != "cpu":
            return torch.accelerator.current_stream()
        return None

    def _learn_source(self, call: Call, work: dist.Work) -> None:
        operation = call.operation
        group = next(g for g in self._groups.values() if g and operation.lane.startswith(g.lane))
        source = group.members[of_torch.source_of(work)]
        self._ledger.count(operation.lane, operation.members, by=-1)
        self._ledger.count(lanes.with_source(operation.lane, source), (source, self._world.rank))

    def _create_group(
        self,
        proceed: Callable[[], Any],
        name: str,
        members: Sequence[int],
        rank: int | None,
        size: int,
        backend: object,
        timeout: timedelta | None,
    ) -> Any:
        __tracebackhide__ = True
        world, is_default = self._world, not members
        if is_default:
            # A test may make a world of its own, in which rank numbers are not ours.
            self._renumbered = (rank, size) != (world.rank, world.size)
            members = list(range(size))
        if self._renumbered or backend == "fake" or world.rank not in members:
            self._ledger.comparable &= not self._renumbered
            return proceed()
        call = self._ledger.issue(
            {
                "name": "init_process_group" if is_default else "new_group",
                "group": name_ranks(members),
                "lane": "new " + lanes.group_lane(name, members),
                "members": list(members),
                "signature": "",
                "data": "",
                "site": _trace_caller()[0],
            },
            timeout=lambda: timeout.total_seconds() if timeout else None,
        )
        return self._block([call], False, proceed)


def _member(group: _Group, index: int) -> int:
    # The backend will refuse a rank that is out of range.
    return group.members[index] if 0 <= index < len(group.members) else index


def _timeout(milliseconds: int, group: Callable[[], Any], device_type: str) -> float | None:
    if milliseconds > 0:
        return milliseconds / 1000
    alive = group()
    return None if alive is None else of_torch.group_timeout(alive, device_type)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, list):
        for element in value:
            yield from _tensors_in(element)
    else:
        yield value


def _storage_of(tensor: torch.Tensor) -> int:
    try:
        with of_torch.unobserved():
            return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0  # A sparse tensor has none.


def _show(tensors: list[torch.Tensor]) -> str:
    if not tensors:
        return ""
    first = f"{str(tensors[0].dtype).removeprefix('torch.')}{list(tensors[0].shape)}"
    if len(tensors) == 1:
        return first
    if all(tensor.shape == tensors[0].shape for tensor in tensors):
        return f"{len(tensors)} x {first}"
    return f"{first} and {len(tensors) - 1} more, {sum(t.numel() for t in tensors)} values in all"


def _reduce_op(boxed: Any) -> str:
    # Older versions of torch do not let Python see which it is.
    return _REDUCE_OPS.get(boxed.op(), "SUM") if hasattr(boxed, "op") else "SUM"


def _trace_caller() -> tuple[Frame | None, list[object], bool]:
    """The user's line, the instructions in between, and whether C++ made the call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and "pytest_distparallel." in frame.f_globals.get("__name__", ""):
        if is_users(frame.f_code.co_filename):
            break
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "") if frame else "torch.autograd"
    from_cpp = caller.startswith(("torch.autograd", "torch.nn", "torch.distributed.utils"))
    origins: list[object] = []
    while frame is not None and not is_users(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith("torch."):
            origins.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    site = frame and Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return site, origins, from_cpp
