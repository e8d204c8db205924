"""Which calls of other threads are sure to come before a thread's next one: vector clocks."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_distparallel.internals import of_python, of_threading
from pytest_distparallel.internals.originals import threading
from pytest_distparallel.rank.comms.callers import acting_for, users_line
from pytest_distparallel.wire.calls import Operation
from pytest_distparallel.wire.frames import Frame

_KEY, _ORIGIN, _PAST = "distparallel clock", "distparallel origin", "distparallel past"

# For each thread, the id of a call of its. A clock is replaced, never changed.
Clock = Mapping[str, int]


class ThreadOrder:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._latest: Clock = {}

    def install(self) -> None:
        vars(threading.current_thread())[_KEY] = {}
        of_threading.watch_hand_overs(self)

    def note(self, operation: Operation) -> None:
        """The calling thread has made this call."""
        with self._lock:
            self._latest = {**self._latest, operation.thread: operation.issued}
        self.learn({operation.thread: operation.issued})

    def now(self) -> Clock:
        # A callback's thread, or one from before the rank began, may be ordered in ways unseen.
        thread = _current()
        return self._latest if thread is None else vars(thread)[_KEY]

    def learn(self, known: Clock) -> None:
        if known and (thread := _current()) is not None:
            self._merge(thread, known)

    def give(self, medium: object) -> None:
        self._merge(medium, self.now())

    def take(self, medium: object) -> None:
        for key in (_KEY, _PAST):
            self.learn(vars(medium).get(key, {}))

    def forget(self) -> None:
        if (thread := _current()) is not None:
            # Whoever joins the thread still learns of it.
            self._merge(thread, self.now(), _PAST)
            vars(thread)[_KEY] = {}

    def launch(self, task: object) -> None:
        self.give(task)
        vars(task)[_ORIGIN] = users_line() or self.origin()

    def run(self, task: object) -> None:
        self.take(task)
        if (thread := _current()) is not None:
            vars(thread)[_ORIGIN] = vars(task).get(_ORIGIN)

    def origin(self) -> Frame | None:
        """The user's line that set this thread to work, such as a call of `async_save`."""
        thread = _current()
        return None if thread is None else vars(thread).get(_ORIGIN)

    def _merge(self, medium: object, known: Clock, key: str = _KEY) -> None:
        with self._lock:
            held = vars(medium).get(key, {})
            newer = {name: last for name, last in known.items() if last > held.get(name, 0)}
            vars(medium)[key] = {**held, **newer}


def _current() -> object:
    thread = of_python.listed_thread(acting_for())
    return thread if thread is not None and _KEY in vars(thread) else None
