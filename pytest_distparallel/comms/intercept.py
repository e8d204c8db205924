"""Observes every collective, send and receive on this rank, whoever makes it.

All of them pass through the dispatcher's c10d operators: those of DTensor, of functional
collectives, of pipelining, and of C++ callers such as DDP's reducer.

The flight recorder would not do, as gloo's omits sends and receives. Nor would the hooks that
process groups call from torch 2.16 on: they lack a transfer's tag, a reduction's op and an
all-to-all's splits, and see no waits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from typing import Any

from pytest_distparallel import devices
from pytest_distparallel.comms import operators, order, recorder, waits
from pytest_distparallel.comms.callers import Caller, Callers, origin
from pytest_distparallel.comms.describe import (
    Buffers,
    Group,
    buffers_of,
    describe_call,
    describe_group,
    parcels,
    tensors_in,
)
from pytest_distparallel.comms.device_calls import aimed_at
from pytest_distparallel.comms.events import Events, Listener
from pytest_distparallel.comms.futures import Futures
from pytest_distparallel.comms.groups import GroupCreation, intercept_group_creation
from pytest_distparallel.comms.layouts import layouts
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.comms.operators import Operator
from pytest_distparallel.comms.races import PendingCalls
from pytest_distparallel.comms.waits import Stores
from pytest_distparallel.comms.works import Batches, Works
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.originals import functools, time, weakref
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.specs import Tracking
from pytest_distparallel.sim.loading import loaded_type
from pytest_distparallel.world import World


class Tracker:
    """Writes each call and wait into the ledger, and tells its listeners."""

    def __init__(
        self,
        ledger: Ledger,
        callers: Callers,
        world: World,
        tracking: Tracking,
        pending: PendingCalls,
        listeners: Sequence[Listener],
    ) -> None:
        self._ledger, self._callers, self._world, self._tracking = ledger, callers, world, tracking
        self._asynchronous, self._in_order = tracking.asynchronous, tracking.runs_in_order
        self._groups: weakref.WeakKeyDictionary[Any, Group | None] = weakref.WeakKeyDictionary()
        self._batches = Batches()
        self._new_operators = operators.NewOperators()
        # The last `batch_isend_irecv`, and the id of its first transfer.
        self._batch: tuple[int | None, int] = None, 0
        self._pending, self._events = pending, Events([pending, *listeners])
        self._creation = GroupCreation(ledger, callers, world, self._events)
        self._works = Works(pending)
        self._is_draining = False
        self._futures = Futures(ledger, callers, world.rank, pending, self._events)
        # A watched process has yet to choose its device, and to ask would start the driver.
        self._main_stream = None if world.device.index is None else self._current_stream()
        self._synchronize = aimed_at(world.device, "synchronize") if self._asynchronous else None

    def install(
        self,
        survivors_store: Callable[[], dist.Store] | None = None,
        intercept_creation: Callable[[Callable[..., Any]], None] = intercept_group_creation,
    ) -> None:
        """With a store, a smaller default group may be made after a rank has died."""
        self._intercept(operators.c10d_operators())
        operators.intercept_tensor_waits(self._wait_for_tensors)
        operators.intercept_functional_batches(self._run_functional_batch)
        self._creation.install(survivors_store, intercept_creation)
        self._callers.install()
        waits.intercept_batches(self._batches.start, self._end_batch)
        waits.intercept_wait(self._wait)
        waits.intercept_futures(self._hand_out_future)
        self._futures.install()
        if self._tracking.has_own_stores:
            Stores(self._ledger, self._callers, self._world.size, self._events).install()
        self._events.install()
        waits.intercept_completion(self._poll, self._order_after)
        if self._asynchronous:
            waits.after_each_synchronize(self._world.device.type, self._synchronized)

    def _intercept(self, found: Iterable[Operator]) -> None:
        for operator in found:
            observer = functools.partial(self._launch, operator)
            operators.intercept_operator(operator.name, observer)

    def catch_up(self) -> None:
        """With operators that a test has defined, too late for its own calls to be seen."""
        if self._tracking.checks != "off" and (late := self._new_operators.take()):
            self._intercept(late)
            self._ledger.lose_count()
            for operator in late:
                recorder.say_that_it_is_unknown(operator)

    def begin(self, allow: Collection[str]) -> None:
        """For each of the controller's orders."""
        self._events.work_began(allow)

    def ignore(self, group: dist.ProcessGroup) -> None:
        """One whose members are not this world's ranks."""
        self._groups[group] = None

    def begin_test(self) -> None:
        self._callers.begin_test()

    def finish(self, is_clean: bool) -> None:
        """`is_clean` unless the work failed or was skipped."""
        self._events.work_ended(is_clean and self._ledger.broken == [])
        self._works.clear()
        self._batches.forget()

    def drain_device(self) -> None:
        """Wait for the device, so that its errors and hangs are charged to the test at fault."""
        __tracebackhide__ = True
        if self._synchronize:
            ledger = self._ledger
            pending = [*ledger.unwaited.values(), *(call for call, _ in ledger.queued)]
            self._is_draining = True
            try:
                ledger.block_on(pending, self._synchronize, is_wait=True)
            finally:
                self._is_draining = False

    def _synchronized(self) -> None:
        if not self._is_draining:
            self._events.device_awaited()

    def _launch(
        self, operator: Operator, proceed: Callable[[], Any], arguments: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        proceed = functools.partial(self._unwatched, recorder.observe, operator, proceed, arguments)
        if (name := operator.kind) is None:
            # It may be the other half of a call that we do count.
            self._ledger.lose_count()
            return proceed()
        process_group = dist.ProcessGroup.unbox(arguments[operator.group])
        with private_torch.unobserved():
            recorded = self._record(name, operator, process_group, arguments)
        if recorded is None:
            return proceed()
        call, buffers, caller = recorded
        self._events.call_recorded(call, buffers)
        started = time.monotonic()
        try:
            if self._ledger.refuses_calls:
                raise dist.DistError(f"{name} is refused, as the ranks are out of step")
            # The call itself can block: NCCL connects on first use.
            result = self._ledger.block_on([call], proceed)
        except BaseException as error:
            if name == "monitored_barrier":
                self._ledger.break_off([call], error)
                raise
            self._ledger.retract(call)
            # A transfer finds at once that its peer has gone; a backend's first call may wait.
            timed_out = time.monotonic() - started >= (call.timeout() or math.inf)
            is_transfer = name in ("send", "recv")
            if isinstance(error, RuntimeError if is_transfer or timed_out else dist.DistError):
                self._ledger.note_error([call], error)
            raise
        self._events.call_launched(call, buffers)
        if (batch := self._batches.open_for(process_group)) is not None:
            batch.append(call)
        is_async, is_held_back = (
            arguments.get("async_op", True),
            self._batches.holds_back(process_group),
        )
        self._follow(call, result, is_async, is_held_back, caller.from_cpp)
        results = [arguments[name] for name in (*operator.outputs, *operator.in_place)]
        self._works.add_results(call, tensors_in(results))
        if batch is None:
            self._events.peers_freed(call.operation)
        return result

    def _run_functional_batch(self, proceed: Callable[[], Any], _: object) -> Any:
        __tracebackhide__ = True
        result, calls = self._batches.run_functional(proceed)
        if calls:
            self._events.peers_freed(calls[-1].operation)
        return result

    def _unwatched(self, function: Callable[..., Any], *arguments: object) -> Any:
        """What a backend does with a call's tensors is no race."""
        __tracebackhide__ = True
        with self._pending.watch.paused():
            return function(*arguments)

    def _record(
        self,
        name: str,
        operator: Operator,
        process_group: dist.ProcessGroup,
        arguments: dict[str, Any],
    ) -> tuple[Call, Buffers, Caller] | None:
        """None for a call that moves no real data, or cannot be placed."""
        data = (*operator.outputs, *operator.in_place, *operator.inputs)
        tensors = list(tensors_in(arguments[operator.agreed or data[0]]))
        group = self._describe_group(process_group)
        if group is None or (tensors and tensors[0].is_meta):
            return None
        world, timeout = self._world, arguments.get("timeout", -1)
        device_type = tensors[0].device.type if tensors else world.device.type
        buffers = buffers_of(operator, arguments, process_group.rank())
        caller = self._callers.trace()
        operation = describe_call(
            world.rank, name, group, arguments, tensors, bool(operator.agreed)
        )
        operation |= caller.fields() | parcels(name, arguments, buffers, len(group.members))
        is_transfer = "peer" in operation
        operation["nbytes"] = buffers.nbytes
        operation["blocks"] = caller.blocks if is_transfer else not arguments.get("async_op", True)
        if batch := self._batches.open_for(process_group):
            operation["batch"] = batch[0].operation.batch
        elif caller.batch is not None and caller.batch == self._batch[0]:
            operation["batch"] = self._batch[1]
        streamed = self._asynchronous and device_type == world.device.type
        is_on_device = streamed and not devices.runs_on_host(group.backends, device_type)
        if streamed and self._in_order and device_type not in group.tagged:
            operation |= self._place_in_queue(process_group, group, operation.get("peer"))
        if self._tracking.checks == "all":
            # A gloo group beside an accelerator's backend is gloo's on a cluster too.
            is_aside = device_type != world.device.type or (
                self._in_order and device_type in group.tagged
            )
            is_portable = not is_aside and name != "monitored_barrier"
            operation |= layouts(
                operator, arguments, buffers, is_portable, self._tracking.follows_rewrite
            )
            operation |= {"is_strict": True, "is_portable": is_portable}
            operation["site"] = caller.site or origin() or operation["site"]
        self._events.call_described(group, operation)
        # gloo fills the output of such a call only inside its wait().
        ends_in_wait = name == "reduce_scatter" and not buffers.listed
        lane = f"{operation['lane']} on {device_type}"
        limit = functools.partial(_timeout, timeout, weakref.ref(process_group), device_type)
        is_simulated = is_on_device and loaded_type() is not None
        is_endless = devices.ignores_timeouts(group.backends, device_type)
        call = self._ledger.issue(
            operation,
            timeout=(lambda: None) if is_endless else limit,
            streamed=streamed,
            origins=caller.origins,
            slot=order.slot_of(
                name, lane, operation.get("queue"), is_on_device, ends_in_wait, is_simulated
            ),
        )
        if caller.batch is not None:
            self._batch = caller.batch, call.operation.batch
        return call, buffers, caller

    def _place_in_queue(
        self, process_group: dist.ProcessGroup, group: Group, peer: int | None
    ) -> dict[str, Any]:
        if self._batches.open_for(process_group) is not None:
            return {"queue": group.lane}
        is_apart = peer is not None and devices.has_queues_for_pairs(
            group.backends,
            self._world.device.type,
            process_group.bound_device_id is not None,
            self._tracking.follows_rewrite,
        )
        return {"queue": f"{group.lane}/{peer}" if is_apart else group.lane}

    def _end_batch(self, proceed: Callable[[], Any], group: dist.ProcessGroup, *_: object) -> Any:
        __tracebackhide__ = True
        calls = self._batches.end(group)
        try:
            work = self._ledger.block_on(calls or None, functools.partial(self._unwatched, proceed))
        except BaseException as error:
            # The rewritten NCCL backend looks at a batch's tensors only now.
            for call in reversed(calls):
                self._ledger.retract(call)
            self._events.calls_awaited(calls)
            if isinstance(error, dist.DistError):
                self._ledger.note_error(calls, error)
            raise
        if work is not None:
            self._works.add(work, calls)
        if calls:
            self._events.peers_freed(calls[-1].operation)
        return work

    def _follow(
        self, call: Call, result: Any, async_op: bool, is_held_back: bool, from_cpp: bool
    ) -> None:
        """Arrange to recognise the wait for a call, in whichever way it comes."""
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None or is_held_back else dist.Work.unbox(boxed)
        if work is not None:
            # An operator that is built from others may hand on the work of one of them.
            known = self._works.calls_of(work)
            inner = [each for each in known if each.operation.issued > call.operation.issued]
            self._works.add(work, [call, *inner])
        if boxed is None or (work is None and not async_op):
            self._events.calls_awaited([call])
            self._settle(call)
        elif work is not None and from_cpp and call.streamed:
            # DDP waits in C++, by the end of the backward pass.
            self._ledger.settle(call, holds_up_later_calls=False)

    def _describe_group(self, group: dist.ProcessGroup) -> Group | None:
        if self._creation.renumbered:
            return None
        if group not in self._groups:
            self._groups[group] = describe_group(group, self._tracking.backends_with_tags)
        return self._groups[group]

    def _wait(self, proceed: Callable[[], Any], work: dist.Work, *timeout: object) -> Any:
        __tracebackhide__ = True
        calls = self._works.calls_of(work)
        self._events.calls_awaited(calls)
        if timeout and isinstance(timeout[0], timedelta):
            self._events.timeout_given(timeout[0].total_seconds())
        result = self._block(calls, any(timeout), proceed)
        if self._works.take(work) and calls[0].operation.peer == lanes.ANY_SOURCE:
            self._learn_source(calls[0], work)
        return result

    def _hand_out_future(self, proceed: Callable[[], Any], work: dist.Work) -> Any:
        __tracebackhide__ = True
        calls, future = self._works.calls_of(work), proceed()
        self._futures.add(future, calls)
        for call in calls:
            # On a device a future is complete at once, and a stream waits for its work unseen.
            if call.streamed:
                self._ledger.queue(call, holds_up_later_calls=False)
        return future

    def _poll(self, proceed: Callable[[], Any], work: dist.Work) -> Any:
        is_complete, calls = proceed(), self._works.calls_of(work)
        (self._events.calls_awaited if is_complete else self._events.calls_polled)(calls)
        return is_complete

    def _order_after(self, proceed: Callable[[], Any], work: dist.Work) -> Any:
        __tracebackhide__ = True
        self._events.calls_awaited(self._works.calls_of(work))
        return proceed()

    def _wait_for_tensors(self, proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        calls = self._works.take_by_results(tensors_in(next(iter(arguments.values()))))
        self._events.calls_awaited(calls)
        return self._block(calls, False, proceed)

    def _block(self, calls: list[Call], timed: bool, proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        result = self._ledger.wait_for(calls, functools.partial(self._unwatched, proceed), timed)
        for call in calls:
            self._settle(call)
        return result

    def _settle(self, call: Call) -> None:
        # What a side stream waits for does not hold up the main stream's later calls.
        on_main_stream = not call.streamed or self._is_on_main_stream()
        self._ledger.settle(call, holds_up_later_calls=on_main_stream)
        if call.operation.is_portable and on_main_stream:
            self._ledger.note_wait(call, self._callers.thread())

    def _is_on_main_stream(self) -> bool:
        stream = self._current_stream()
        if stream is not None and self._main_stream is None:
            return bool(stream.stream_id == 0)
        return bool(stream == self._main_stream)

    def _current_stream(self) -> Any:
        if self._asynchronous and self._world.device.type != "cpu":
            return torch.accelerator.current_stream(torch.accelerator.current_device_index())
        return None

    def _learn_source(self, call: Call, work: dist.Work) -> None:
        operation = call.operation
        group = next(g for g in self._groups.values() if g and operation.lane.startswith(g.lane))
        source = group.members[private_torch.source_of(work)]
        self._ledger.count(operation.lane, operation.members, by=-1)
        self._ledger.count(lanes.with_source(operation.lane, source), (source, self._world.rank))


def _timeout(milliseconds: int, group: Callable[[], Any], device_type: str) -> float | None:
    if milliseconds > 0:
        return milliseconds / 1000
    alive = group()
    return None if alive is None else private_torch.group_timeout(alive, device_type)
