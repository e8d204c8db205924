"""A rank's record of the communication in one test, and of which thread waits for what."""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pytest_distparallel.comms.journal import Journal
from pytest_distparallel.comms.order import Slot
from pytest_distparallel.compat.originals import hashlib, threading, time
from pytest_distparallel.protocol import history
from pytest_distparallel.protocol.calls import WINDOW, Operation, Tally
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.messages import SpanBegan, SpanEnded

T = TypeVar("T")

_BROKEN_WAITS = 16
# The shortest of torch's own timeouts. A test cannot be counting on one that long.
_DEFAULT_GROUP_TIMEOUT = 600
# Bound now, since a test may mock the module.
_quote = json.encoder.encode_basestring_ascii

Lane = tuple[Sequence[int], int, int]


@dataclass(frozen=True, eq=False)
class Call:
    """An operation, with what only its own rank needs to know about it."""

    operation: Operation
    # The seconds after which a wait for it gives up by itself.
    timeout: Callable[[], float | None]
    # Whether a wait for it only queues it on the device's stream.
    streamed: bool = False
    # The instructions inside torch that led to it. A thread still at one has not got past it.
    origins: Sequence[object] = ()
    slot: Slot = field(default_factory=Slot)
    lane_before: Lane | None = field(default=None, repr=False)


def _identity(error: BaseException) -> object:
    # The exception itself would keep the test's frames, and so its tensors, alive. Another may get
    # its id, and harnesses add lines to its message.
    message = next((each for each in error.args if isinstance(each, str)), "")
    return id(error), type(error), message.partition("\n")[0]


def _mark(number: int, signature: str) -> int:
    """A call's share of its lane's checksum, which can be taken out again.

    A CRC would not do: it is linear, so two like differences cancel.
    """
    text = f"{number} {signature}".encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") if signature else 0


class Ledger:
    def __init__(self, journal: Journal, trace: Callable[[Message], None] | None = None) -> None:
        self.journal, self._trace = journal, trace
        self.lock = threading.RLock()
        self.clock = 0
        # By thread. None stands for a wait that may end by itself, or that we know nothing of.
        self.waits: dict[int, Sequence[Call] | None] = {}
        # The same, with the waits that have a timeout.
        self.awaited: dict[int, Sequence[Call]] = {}
        # Once the ranks are out of step, a new call could only pair with the wrong one.
        self.refuses_calls = False
        # Kept from run to run, as pytest tells of a thread's exception only later.
        self._broken: deque[tuple[object, Sequence[Call]]] = deque(maxlen=_BROKEN_WAITS)
        self.begin(math.inf)

    def begin(self, deadline: float) -> None:
        with self.lock:
            self.clock += 1
            self.deadline = deadline
            self.lanes: dict[str, Lane] = {}
            self.operations: deque[Operation] = deque(maxlen=WINDOW)
            self.unwaited: dict[int, Call] = {}
            self.queued: deque[tuple[Call, int]] = deque(maxlen=WINDOW)
            # The calls behind each future that is not complete; none if we do not know them.
            self.futures: dict[object, Sequence[Call]] = {}
            # The calls whose waits raised. None if the counts cannot be trusted at all.
            self.broken: list[tuple[str, int]] | None = []
            # The keys written to stores, unless they are too many.
            self.keys: set[str] | None = set()
            # How many default groups the test has made.
            self.worlds = 0
            # Whether the rules need more of the calls than the tally has.
            self.needs_journal = False
            self.refusals = 0
            self.journal.begin()

    def count(self, lane: str, members: Sequence[int], signature: str = "", by: int = 1) -> int:
        """Add a call to a lane, and return its number there."""
        with self.lock:
            _, number, checksum = self.lanes.get(lane, (members, 0, 0))
            self.lanes[lane] = members, number + by, checksum ^ _mark(number + by, signature)
            return number + by

    def issue(self, operation: dict[str, Any], **details: Any) -> Call:
        """Record a call. `operation` holds the fields of an Operation but for its two numbers."""
        lane = operation["lane"]
        # The two ends of a transfer may differ in size.
        signature = operation["signature"] if operation.get("peer") is None else ""
        with self.lock:
            # Another thread's wait may end, and move the clock on, at any time.
            clock = self.clock = self.clock + 1
            before = self.lanes.get(lane)
            number = self.count(lane, operation["members"], signature)
            batch = operation.pop("batch", clock)
            issued = Operation(issued=clock, number=number, batch=batch, **operation)
            call = self.unwaited[clock] = Call(issued, lane_before=before, **details)
            if len(self.unwaited) > WINDOW:
                del self.unwaited[next(iter(self.unwaited))]
            self.operations.append(issued)
            root = issued.module and issued.module.root
            self.journal.write_call(issued, (*operation.items(), root))
            self.needs_journal |= bool(issued.sends or issued.receives or issued.is_strict)
            self.needs_journal |= bool(issued.module and issued.module.wrapper == "FSDP")
        return call

    def aside(self, operation: dict[str, Any], **details: Any) -> Call:
        """A wait that pairs with no call of a peer's, and so is in no lane."""
        with self.lock:
            self.clock += 1
            blank: dict[str, Any] = {"group": "", "signature": "", "data": "", "number": 0}
            return Call(Operation(issued=self.clock, **blank | operation), **details)

    def remember(self, operation: dict[str, Any]) -> None:
        """The same, for something that only the rules need to see."""
        with self.lock:
            made = self.aside(operation, timeout=lambda: None).operation
            self.journal.write_call(made, made.issued)
            self.needs_journal = True

    def note_wait(self, call: Call, thread: str) -> None:
        """For the rule on order: this thread's later calls start only once the call is complete."""
        with self.lock:
            self.journal.write(history.WAITED, call.operation.issued, self.clock, _quote(thread))

    def lose_count(self) -> None:
        """From now on, calls of different ranks that have one number may not be paired."""
        with self.lock:
            if self.broken is not None:
                self.journal.write(history.LOST_COUNT, self.clock)
            self.broken = None

    def retract(self, call: Call) -> None:
        """Forget a call that the backend refused outright."""
        operation = call.operation
        with self.lock:
            self.refusals += 1
            self.lanes[operation.lane] = call.lane_before or (operation.members, 0, 0)
            self.unwaited.pop(operation.issued, None)
            if operation in self.operations:
                self.operations.remove(operation)
            self.journal.write(history.REFUSED, operation.issued)

    def block_on(
        self,
        calls: Sequence[Call] | None,
        proceed: Callable[[], T],
        is_wait: bool = False,
        timed: bool = False,
    ) -> T:
        """Run `proceed`, during which this thread needs `calls` to complete, or a timeout."""
        __tracebackhide__ = True
        thread = threading.get_ident()
        if calls:
            self.begin_span(calls[0], is_wait)
        self.waits[thread], self.awaited[thread] = None if timed else calls, calls or ()
        try:
            return proceed()
        finally:
            self.waits.pop(thread, None)
            self.awaited.pop(thread, None)
            self.clock += 1
            if calls:
                self.end_span()

    @property
    def is_traced(self) -> bool:
        return self._trace is not None

    def begin_span(self, call: Call, is_wait: bool) -> None:
        if self._trace:
            self._trace(SpanBegan(threading.get_ident(), time.time(), call.operation, is_wait))

    def end_span(self) -> None:
        if self._trace:
            self._trace(SpanEnded(threading.get_ident(), time.time()))

    def wait_for(self, calls: Sequence[Call], proceed: Callable[[], T], timed: bool = False) -> T:
        """Like `block_on`, for calls that the backend has accepted."""
        __tracebackhide__ = True
        try:
            return self.block_on(calls or None, proceed, True, timed)
        except BaseException as error:
            self.break_off(calls, error)
            raise

    def settle(self, call: Call, *, holds_up_later_calls: bool = True) -> None:
        """A wait for the call has returned: it is complete, or queued on the stream."""
        with self.lock:
            if self.unwaited.pop(call.operation.issued, None) and call.streamed:
                self.queue(call, holds_up_later_calls=holds_up_later_calls)

    def queue(self, call: Call, *, holds_up_later_calls: bool) -> None:
        """Note that one of the device's streams waits for the call."""
        with self.lock:
            self.queued.append((call, self.clock if holds_up_later_calls else 1 << 62))

    def expect_future(self, calls: Sequence[Call]) -> Callable[[object], None]:
        """Note that callbacks may run once the calls complete. Returns one that says they have."""
        key = object()

        def complete(_future: object) -> None:
            with self.lock:
                self.futures.pop(key, None)
                # The test's own callbacks are about to run, so any standstill starts afresh.
                self.clock += 1

        with self.lock:
            self.futures[key] = calls
        return complete

    def break_off(self, calls: Sequence[Call], error: BaseException) -> None:
        """A wait raised. Unless it did so on every member, the group's counts mean no more."""
        with self.lock:
            if not calls:
                self.lose_count()
            for operation in (call.operation for call in calls):
                place = operation.lane, operation.number
                self.journal.write(history.BROKE, operation.issued, self.clock)
                if self.broken is not None and place not in self.broken and place[0] in self.lanes:
                    self.broken.append(place)
                    self._unmark(operation)
        self.note_error(calls, error)

    def _unmark(self, operation: Operation) -> None:
        """The backend has told the test of any disagreement, and the test may expect that."""
        if operation.peer is None:
            members, number, checksum = self.lanes[operation.lane]
            mark = _mark(operation.number, operation.signature)
            self.lanes[operation.lane] = members, number, checksum ^ mark

    def note_error(self, calls: Sequence[Call], error: BaseException) -> None:
        self._broken.append((_identity(error), calls))

    def awaited_in(self, error: BaseException | None) -> list[Operation]:
        """The calls in which an exception arose, or one that it was raised in place of."""
        seen = set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            noted = [calls for known, calls in self._broken if known == _identity(error)]
            if calls := noted[-1] if noted else self._awaited_in_cpp(error):
                return [call.operation for call in calls]
            error = error.__cause__ or error.__context__
        return []

    def _awaited_in_cpp(self, error: BaseException) -> list[Call]:
        """DDP, for one, waits unseen before it returns from the instruction that made the call."""
        entry = error.__traceback__
        while entry and entry.tb_next:
            entry = entry.tb_next
        here = entry and (entry.tb_frame.f_code, entry.tb_lasti)
        calls = [call for call in list(self.unwaited.values()) if here in call.origins]
        return calls[-_BROKEN_WAITS:]

    def is_timed(self, call: Call) -> bool:
        timeout = call.timeout()
        return timeout is not None and timeout < min(self.deadline, _DEFAULT_GROUP_TIMEOUT)

    def tally(self, *step: int) -> Tally:
        with self.lock:
            broken = self.broken and list(self.broken)
            return Tally(dict(self.lanes), broken == [], (self.refusals, *step), broken or None)
