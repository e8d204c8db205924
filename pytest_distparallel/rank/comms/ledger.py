"""A rank's record of the communication in one test, and of which thread waits for what."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pytest_distparallel.internals.originals import threading, zlib
from pytest_distparallel.rank.comms.journal import Journal
from pytest_distparallel.wire.calls import Operation, Tally

T = TypeVar("T")

# Older operations are taken to have completed.
WINDOW = 1024
_BROKEN_WAITS = 16
# The shortest of torch's own timeouts. A test cannot be counting on one that long.
_DEFAULT_GROUP_TIMEOUT = 600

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
    lane_before: Lane | None = field(default=None, repr=False)


def _identity(error: BaseException) -> object:
    # The exception itself would keep the test's frames, and so its tensors, alive. Another may get
    # its id, and harnesses add lines to its message.
    message = next((each for each in error.args if isinstance(each, str)), "")
    return id(error), type(error), message.partition("\n")[0]


class Ledger:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.lock = threading.RLock()
        self.clock = 0
        # By thread. None stands for a wait that may end by itself, or that we know nothing of.
        self.waits: dict[int, Sequence[Call] | None] = {}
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
            self.comparable = True
            self.refusals = 0
            self._journal.clear()

    def count(self, lane: str, members: Sequence[int], signature: str = "", by: int = 1) -> int:
        """Add a call to a lane, and return its number there."""
        with self.lock:
            _, number, checksum = self.lanes.get(lane, (members, 0, 0))
            self.lanes[lane] = members, number + by, zlib.crc32(signature.encode(), checksum)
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
            operation.setdefault("batch", clock)
            issued = Operation(issued=clock, number=number, **operation)
            call = self.unwaited[clock] = Call(issued, lane_before=before, **details)
            if len(self.unwaited) > WINDOW:
                del self.unwaited[next(iter(self.unwaited))]
            self.operations.append(issued)
            self._journal.write(issued)
        return call

    def retract(self, call: Call) -> None:
        """Forget a call that the backend refused outright."""
        operation = call.operation
        with self.lock:
            self.refusals += 1
            self.lanes[operation.lane] = call.lane_before or (operation.members, 0, 0)
            self.unwaited.pop(operation.issued, None)
            if operation in self.operations:
                self.operations.remove(operation)

    def block_on(self, calls: Sequence[Call] | None, proceed: Callable[[], T]) -> T:
        """Run `proceed`, during which this thread needs `calls` to complete."""
        __tracebackhide__ = True
        thread = threading.get_ident()
        self.waits[thread] = calls
        try:
            return proceed()
        finally:
            self.waits.pop(thread, None)
            self.clock += 1

    def wait_for(self, calls: Sequence[Call], proceed: Callable[[], T], timed: bool = False) -> T:
        """Like `block_on`, for calls that the backend has accepted."""
        __tracebackhide__ = True
        try:
            return self.block_on(None if timed else calls or None, proceed)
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
        """A wait raised, after which neither the counts nor the group can be trusted."""
        self.comparable = False
        self.note_error(calls, error)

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
            return Tally(dict(self.lanes), self.comparable, (self.refusals, *step))
