"""Answers "where are you?" from a thread, while the test may be blocked.

A rank is blocked only if each of its threads is in an untimed wait for communication, or parked
until another thread wakes it. An incomplete future counts as a thread that waits for its calls,
since its callbacks could act, and a thread that waits for a future counts as parked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from types import CodeType
from typing import Protocol

from pytest_distparallel.comms import reachability, threads
from pytest_distparallel.comms.callers import Callers, working_for
from pytest_distparallel.comms.device_waits import held_by_driver, synchronizing_functions
from pytest_distparallel.comms.groups import Meshes
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.comms.recovery import break_off_waits
from pytest_distparallel.comms.threads import LoadMeter, Place
from pytest_distparallel.compat import private_python, private_torch
from pytest_distparallel.compat.originals import signal, threading
from pytest_distparallel.compat.torch_originals import torch
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import CALLBACK
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.messages import BreakOff, OtherThread, Position, Probe
from pytest_distparallel.protocol.specs import Tracking
from pytest_distparallel.protocol.stacks import chain_of

FINISHED = "finished"
# While it waits for its threads to end.
STOPPING = "stopping"


class Teardowns(Protocol):
    # The test's own fixtures that have yet to be torn down.
    of_the_test: set[object]

    def cut_short(self) -> None: ...


class Responder:
    def __init__(
        self,
        probes: Channel,
        send: Callable[[Message], None],
        ledger: Ledger,
        callers: Callers,
        tracking: Tracking,
        teardowns: Teardowns | None = None,
        when_cut_off: Callable[[], None] = lambda: None,
    ) -> None:
        self._teardowns, self._callers = teardowns, callers
        self._probes, self._send, self._when_cut_off = probes, send, when_cut_off
        self._ledger, self._asynchronous = ledger, tracking.asynchronous
        self._is_blind, self._is_stopped = tracking.checks == "off", False
        self._main, self._descendants = threads.main_ident(), LoadMeter()
        self._device_type: str | None = None
        self._ask_device: Callable[[], Iterable[int] | None] = lambda: None
        self._idle_names = [name.replace("[", "[[]") for name in tracking.idle_threads]
        self._synchronizing: Mapping[CodeType, bool] = {}
        self.meshes = Meshes()
        self.phase = "start-up"
        self.unseeded: Callable[[], Sequence[str]] = tuple
        # For messages that are no probes.
        self.obey: Callable[[Message], None] = lambda _: None
        # Why this rank's deadlocks may go unseen, in words that fit a reason to replace it.
        self.failure: str | None = None
        self._answering = threading.Lock()
        private_python.start_unlisted_thread(self._serve)

    def stop(self, patience: float = -1) -> None:
        """Before Python is finalised, when a thread that returns from torch aborts the process."""
        self._is_stopped = True
        if self._answering.acquire(timeout=patience):
            self._answering.release()

    def watch_device(self, device_type: str, ask: Callable[[], Iterable[int] | None]) -> None:
        """Probes are answered from before the rank has a device, since binding one can hang.

        `ask` gives the threads that wait for the device, if it can tell.
        """
        self._device_type, self._ask_device = device_type, ask

    def learn_device_waits(self, device: torch.device) -> None:
        """Once the device's hooks have set it up."""
        if self._asynchronous:
            self._synchronizing = synchronizing_functions(device)

    def _serve(self) -> None:
        try:
            while True:
                probe = self._probes.receive()
                with self._answering:
                    if self._is_stopped:
                        return
                    self._obey(probe)
        except BaseException as error:
            # The channel also ends if a test closes it, and then has the cause.
            cause = error.__cause__ or error
            if isinstance(cause, EOFError | ConnectionError):
                self._when_cut_off()
            self.failure = f"the thread that answers probes died of {cause!r}"

    def _obey(self, probe: Message) -> None:
        if isinstance(probe, Probe):
            self._send(self._answer(probe.detailed))
        elif isinstance(probe, BreakOff):
            self._ledger.refuses_calls = True
            if probe.cuts_teardown and self._teardowns:
                self._teardowns.cut_short()
            break_off_waits()
        else:
            try:
                self.obey(probe)
            except Exception as error:
                # With no answer the hold ends by itself, and this thread must hear of that.
                self.failure = f"a probe raised {error!r}"
            finally:
                private_python.stay_unlisted()

    def unseen_waits(self) -> Sequence[Call]:
        """What the main thread needs outside any call that we track: on the device, or in C++."""
        with self._ledger.lock:
            places = threads.places()
            on_device = self._waiting_for_device(places).intersection(working_for(self._main))
            ident = next(iter(on_device & places.keys()), self._main)
            return self._unseen_needs(places[ident], ident in on_device)

    def _answer(self, detailed: bool) -> Position:
        try:
            return self._position(detailed)
        except BaseException as error:
            self.failure = f"a probe raised {error!r}"
            # The controller sends no further probe until each rank has answered.
            return Position(self._ledger.clock, self.phase, blocked=False)
        finally:
            private_python.stay_unlisted()

    def _position(self, detailed: bool) -> Position:
        ledger, child_load = self._ledger, self._descendants.load()
        is_at_large = detailed and self.phase != FINISHED and self._main not in ledger.waits
        is_asleep = (threads.is_resting if is_at_large else threads.is_asleep)(self._main)
        with ledger.lock:
            clock, phase = ledger.clock, self.phase
            places = threads.places(with_stacks=detailed)
            # The main thread comes first, so that reports speak of its wait.
            places = {self._main: places[self._main]} | places
            on_device = self._waiting_for_device(places)
            needs = {i: self._needs(i, place, i in on_device) for i, place in places.items()}
            waits = [calls for calls in needs.values() if calls]
            idle = [ident for ident, calls in needs.items() if not calls]
            able = {i for i in idle if not self._cannot_act(i, places[i], bool(waits))}
            if needs[self._main] or phase == FINISHED:
                able -= self._timekeepers(able, places)
            # A future's callbacks are as good as a thread that waits for its calls.
            futures = list(ledger.futures.values())
            blocked = not able and all(map(self._must_complete, futures)) and not _alarm_is_set()
            own = needs[self._main] or self._awaited_by(self._main)
            awaited = own[-1].operation.issued if own else 0
            if not detailed:
                return Position(clock, phase, blocked, awaited=awaited, child_load=child_load)
            if blocked or (self._is_on_future(self._main) and not waits):
                waits += filter(None, futures)
            if not waits and self._is_on_future(self._main):
                waits.append(own)
            asides = [c.operation for calls in list(ledger.awaited.values()) for c in calls]
            oldest = ledger.operations[0].issued if ledger.operations else 0
            old = [each for each in asides if each.number and each.issued < oldest]
            keys = None if ledger.keys is None or threads.has_children() else list(ledger.keys)
            return Position(
                clock,
                phase,
                blocked,
                [[call.operation.issued for call in calls] for calls in waits],
                detailed=True,
                synchronizing=self._main in on_device,
                frames=places[self._main].stack,
                tally=ledger.tally(),
                operations=[*old, *ledger.operations, *(e for e in asides if not e.number)],
                queued=[(call.operation.issued, clock) for call, clock in ledger.queued],
                outstanding=list(ledger.unwaited),
                has_teardown=bool(self._teardowns and self._teardowns.of_the_test),
                awaited=awaited,
                journal=ledger.journal.unsent(),
                mesh=self.meshes.behind(reversed(ledger.operations)),
                threads=list(self._other_threads(places, needs, able)),
                hindrance=self._hindrance(self._main in able),
                is_asleep=is_asleep,
                keys=keys,
                child_load=child_load,
                unseeded=self.unseeded(),
                is_interrupted=self._is_interrupted(),
            )

    def _is_interrupted(self) -> bool:
        error = private_python.exception_in_flight(self._main)
        return error is not None and KeyboardInterrupt in map(type, chain_of(error))

    def _needs(self, ident: int, place: Place, on_device: bool) -> Sequence[Call]:
        """The calls that must complete before a thread can go on; none if it might anyway."""
        ledger = self._ledger
        if ident in ledger.waits:
            calls = [] if self._is_on_future(ident) else ledger.waits.get(ident) or []
        else:
            calls = self._unseen_needs(place, on_device)
        # Device drivers spin while they wait; on CPU a thread that is waiting sleeps.
        if self._must_complete(calls) and (self._asynchronous or threads.is_asleep(ident)):
            return calls
        return []

    def _unseen_needs(self, place: Place, on_device: bool) -> Sequence[Call]:
        ledger = self._ledger
        if on_device:
            calls = [call for call, _ in ledger.queued]
            # The device's own synchronize, unlike a stream's or an event's, waits for everything.
            if self._synchronizing.get(place.code):
                calls += [call for call in ledger.unwaited.values() if call.streamed]
            return calls
        if self._asynchronous:
            return []
        # C++ code, such as DDP's, waits without our seeing it, before it returns.
        here = (place.code, place.instruction)
        return [call for call in ledger.unwaited.values() if here in call.origins]

    def _is_on_future(self, ident: int) -> bool:
        """Such a thread is as good as parked: the calls behind the future are counted apart."""
        return any(call.operation.lane == lanes.FUTURE for call in self._awaited_by(ident))

    def _awaited_by(self, ident: int) -> Sequence[Call]:
        return self._ledger.awaited.get(ident, ())

    def _hindrance(self, main_can_act: bool) -> str:
        ledger = self._ledger
        if self._is_blind:
            return "has its calls unseen, as the checks are off"
        if main_can_act and self._awaited_by(self._main):
            is_timed = not self._must_complete(ledger.waits.get(self._main) or [])
            return "waits with a timeout, which may end the wait" if is_timed else ""
        if _alarm_is_set():
            return "has an alarm set, whose handler could act"
        if not all(map(self._must_complete, ledger.futures.values())):
            return "has a future that may complete by itself, and run a callback"
        return ""

    def _other_threads(
        self, places: Mapping[int, Place], needs: Mapping[int, Sequence[Call]], able: Set[int]
    ) -> Iterator[OtherThread]:
        have_called = {operation.thread for operation in self._ledger.operations}
        for ident, place in places.items():
            name = self._callers.name_of(ident) or CALLBACK
            if ident != self._main and (needs[ident] or ident in able or name in have_called):
                awaited = [call.operation.issued for call in needs[ident]]
                yield OtherThread(name, place.stack, awaited, ident in able)

    def _timekeepers(self, able: Set[int], places: Mapping[int, Place]) -> set[int]:
        """Of these threads, those that will end no wait, such as a heartbeat."""
        named = {
            ident
            for ident in able - {self._main}
            if (thread := private_python.listed_thread(ident))
            if any(fnmatchcase(thread.name, pattern) for pattern in self._idle_names)
        }
        # One that ends would wake a thread that joins it.
        if named == able or any(place.is_joining for place in places.values()):
            return named
        frames = private_python.innermost_frames()
        del frames[threading.get_ident()]
        others = (ident for ident in able - named - {self._main} if ident in frames)
        return named | {ident for ident in others if reachability.only_keeps_time(frames[ident])}

    def _must_complete(self, calls: Sequence[Call]) -> bool:
        """Whether a wait for these calls is known to end in no other way."""
        return bool(calls) and not any(map(self._ledger.is_timed, calls))

    def _cannot_act(self, ident: int, place: Place, others_wait: bool) -> bool:
        # A spawned rank still has the threads that a forked one does without.
        thread = private_python.listed_thread(ident)
        if thread and private_python.is_needless_on_ranks(thread):
            return True
        is_on_future = self._is_on_future(ident)
        parked = (place.parked or place.is_idle or is_on_future) and threads.is_asleep(ident)
        if ident != self._main or (parked and is_on_future):
            return parked
        # On an accelerator the backward pass runs on another thread, which may be the one waiting.
        in_backward = self._asynchronous and private_torch.is_backward(place.code)
        is_awaiting_others = others_wait or self.phase == STOPPING
        return self.phase == FINISHED or (is_awaiting_others and (parked or in_backward))

    def _waiting_for_device(self, places: Mapping[int, Place]) -> set[int]:
        """The threads that wait for the device, outside any call that we track."""
        ledger = self._ledger
        if not (self._asynchronous and self._device_type and (ledger.queued or ledger.unwaited)):
            return set()
        found = {ident for ident, place in places.items() if place.code in self._synchronizing}
        if (told := self._ask_device()) is None:
            told = held_by_driver(self._device_type, places.keys() - found - ledger.waits.keys())
        blocked = set(told)
        if blocked - places.keys():
            # Autograd's thread has no Python frame, and its wait is that of whoever it works for.
            found |= {
                ident for ident, place in places.items() if private_torch.is_backward(place.code)
            }
        return found | blocked


def _alarm_is_set() -> bool:
    """pytest-timeout's, in a watched pytest process, could only fail the test."""
    if signal.getitimer(signal.ITIMER_REAL)[0] == 0:
        return False
    return getattr(signal.getsignal(signal.SIGALRM), "__module__", "") != threads.TIMEOUT_PLUGIN
