"""Hears what the simulated device finds, and puts it into the protocol's terms.

The device keeps the order of its streams and of its groups' calls (sim/csrc/races). So for those
calls it also finds what races.py looks for elsewhere.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pytest_distparallel.comms import callers, harmless, readers, tensor_access
from pytest_distparallel.comms.describe import Buffers
from pytest_distparallel.comms.events import Listener
from pytest_distparallel.comms.ledger import Call
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.originals import os, threading, weakref
from pytest_distparallel.protocol import stacks
from pytest_distparallel.protocol.calls import Line, Race, RaceRule
from pytest_distparallel.protocol.messages import Finding
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.protocol.stacks import TELLS_CALLS_APART, Frame
from pytest_distparallel.protocol.streams import (
    LeftDevice,
    OtherDevice,
    Stream,
    StreamRace,
    Use,
)
from pytest_distparallel.sim.extension import extension

_MOST_FRAMES = 3
_ACTIONS = {"_local_scalar_dense": "item"}
_LOADERS: Sequence[tuple[str, Literal["object", "file"]]] = (
    (private_torch.UNPICKLE_FUNCTION, "object"),
    (private_torch.RESTORE_FUNCTION, "file"),
)


@dataclass(frozen=True)
class Home:
    """A rank's own device."""

    device_type: str
    index: int
    # The rank that each device of its node was given to.
    owners: Sequence[int]

    @classmethod
    def of(cls, spec: RankSpec) -> Home | None:
        if spec.device_index is None:
            return None
        first = spec.rank - spec.local_rank
        # Another harness's workers get no such variable, and are on one machine.
        ranks = range(first, first + int(spec.variables.get("LOCAL_WORLD_SIZE", spec.size)))
        return cls(spec.device_type, spec.device_index, ranks)


class StreamChecks(Listener):
    """One for a process. It watches from `work_began` to `work_ended`."""

    # The pytest process, whose ordinary tests have theirs.
    taken_in: ClassVar[int | None] = None

    def __init__(
        self, tell: Callable[[Finding], None], is_strict: bool, home: Home | None = None
    ) -> None:
        self._tell, self._is_strict, self._home = tell, is_strict, home
        self._sim = extension()
        self._is_installed = self._has_strayed = False
        self._mask = self._current_mask()

    def install(self) -> None:
        for method in (
            StreamChecks.on_race,
            StreamChecks.on_other_device,
            StreamChecks.on_download,
        ):
            private_torch.hide_from_compiler(method)
        self._sim.listen(self, stacks.runner_files(), private_torch.BACKWARD_FUNCTION)
        self._is_installed = True

    def work_began(self, allow: Collection[str]) -> None:
        if self._is_installed:
            self._has_strayed = False
            own = self._home.index if self._home and self._is_strict else -1
            self._sim.begin_watching(own, self._is_strict, "host-race" not in allow)

    def call_recorded(self, call: Call, buffers: Buffers) -> None:
        if call.slot.is_simulated:
            self._sim.label_next_call(call.operation)

    def work_ended(self, is_clean: bool) -> None:
        if not self._is_installed:
            return
        self._sim.forget_launches()
        self._stop_reading_if_done()
        self._sim.end_watching()
        if self._has_strayed and not self._sim.has_used_own_device():
            self._tell(LeftDevice())

    def on_race(self, race: Any) -> None:
        earlier, later = _use(race.earlier), _use(race.later)
        if harmless.is_harmless(race, earlier, later):
            return
        allocated_on = race.allocated_on and _stream(*race.allocated_on)
        if earlier.call and earlier.is_in_flight and not allocated_on:
            rule: RaceRule = "changed-in-flight" if later.writes else "read-before-wait"
            self._tell(Race(rule, earlier.call, later.action, later.site))
        else:
            self._tell(StreamRace(earlier, later, allocated_on, _place(race.freed_at)[0]))

    def on_other_device(self, index: int, pins: bool, lines: Sequence[Line]) -> None:
        home = self._home
        # A test that narrows its devices has numbered them anew.
        if home is None or self._current_mask() != self._mask:
            return
        site, through = _place(lines)
        functions = {function for *_, function in lines}
        if site is None or site.owner not in TELLS_CALLS_APART:
            # torch pins under any context that the process has. Its loader would make a new one.
            if pins and private_torch.PINNING_FUNCTION not in functions:
                return
            site = callers.origin() or site
        self._has_strayed = True
        thread = threading.current_thread()
        is_main = callers.acting_for() == threading.main_thread().ident
        self._tell(
            OtherDevice(
                f"{home.device_type}:{index}",
                home.owners[index] if index < len(home.owners) else None,
                pins,
                site,
                through,
                "" if is_main else thread.name,
                next((kind for name, kind in _LOADERS if name in functions), ""),
            )
        )

    def on_download(self) -> None:
        readers.observe(self._read, (*readers.READING, "numpy"))

    def _stop_reading_if_done(self) -> bool:
        # Or another thread's new copy could come between the two.
        with readers.lock:
            if is_done := bool(self._sim.forget_downloads()):
                readers.observe(self._read, ())
        return is_done

    def _read(self, method: str, tensor: Any, proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        race = None
        if not self._stop_reading_if_done() and tensor_access.has_own_memory(tensor):
            race = self._sim.race_in_reading(readers.READING.get(method, method), tensor)
        if race is None or (method == "numpy" and not race.is_of_every_byte):
            return proceed()
        if method != "numpy":
            self.on_race(race)
            return proceed()
        # An array may be made early and read late, but not once it is gone.
        weakref.finalize(array := proceed(), self._report_if_under_way, race).atexit = False
        return array

    def _report_if_under_way(self, race: Any) -> None:
        if self._sim.is_under_way(race.earlier):
            self.on_race(race)

    def _current_mask(self) -> str | None:
        return os.environ.get(self._sim.visibility_variable())


def _use(access: Any) -> Use:
    call, waited_on = access.label, access.waited_on
    name = access.action.rpartition("::")[2]
    elements = access.nbytes // access.dtype.itemsize
    stream = waited_on or access.stream
    return Use(
        call.name if call else _ACTIONS.get(name, name),
        access.writes,
        f"{str(access.dtype).removeprefix('torch.')}[{elements}]",
        stream and _stream(*stream),
        *_place(access.lines),
        access.in_backward_pass,
        call,
        access.is_call and not waited_on,
    )


def _stream(device: int, number: int, made_at: Sequence[Line] | None) -> Stream:
    site, through = _place(made_at or ())
    return Stream(device, number, made_at is None and number != 0, next(iter(through), site))


def _place(lines: Sequence[Line]) -> tuple[Frame | None, Sequence[Frame]]:
    """The user's line, and the frames inside it of the library that may be at fault."""
    frames = [Frame(*line) for line in lines]
    inner = list(itertools.takewhile(lambda frame: frame.owner != "user", frames))
    torchs = itertools.takewhile(lambda frame: frame.owner != "library", inner)
    through = [frame for frame in torchs if private_torch.manages_streams(frame.file)][:1]
    through += [frame for frame in inner if frame.owner == "library"][:_MOST_FRAMES]
    if len(inner) < len(frames):
        return frames[len(inner)], through
    through = through or [frame for frame in inner if frame.owner == "torch"][:1]
    return (through[-1], through[:-1]) if through else (None, ())
