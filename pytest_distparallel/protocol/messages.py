"""What the controller, its hosts and their ranks say to one another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_distparallel.protocol.calls import Operation, Race, Tally
from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.specs import Hazards, RankSpec
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.protocol.streams import LeftDevice, OtherDevice, StreamRace

# All that a rank checks for itself. A host relays only the messages that this module imports.
Finding = Race | StreamRace | OtherDevice | LeftDevice

# The most of one stream of one rank that a test's report keeps.
OUTPUT_LIMIT = 512 * 1024


# Hosts under torchrun


@dataclass(frozen=True)
class Hello(Message):
    """A host that torchrun started introduces itself."""

    token: str
    rank: int
    machine: int
    tests: Sequence[str]
    problem: str | None = None


@dataclass(frozen=True)
class Goodbye(Message):
    exit_status: int


# Controller to host


@dataclass(frozen=True)
class StartRanks(Message):
    """With port 0, the host opens the store's socket for rank 0. Else the store is served there."""

    pool: int
    specs: Sequence[RankSpec]
    address: str
    port: int
    stream_output: bool


@dataclass(frozen=True)
class ToRanks(Message):
    pool: int
    message: Message
    rank: int | None = None


@dataclass(frozen=True)
class RunWindow(Message):
    """Begin the first test, and each further one once the last has plainly passed."""

    pool: int
    size: int
    tests: Sequence[RunTest]


@dataclass(frozen=True)
class ExtendWindow(Message):
    """Unless it has closed."""

    pool: int
    tests: Sequence[RunTest]


@dataclass(frozen=True)
class CloseWindow(Message):
    pool: int


@dataclass(frozen=True)
class DumpStack(Message):
    pool: int
    rank: int


@dataclass(frozen=True)
class EndRank(Message):
    """Interrupt a rank, as Ctrl-C would, or kill it with its descendants."""

    pool: int
    rank: int
    kill: bool


# Controller to rank


@dataclass(frozen=True)
class Order(Message):
    """Work for every rank. Until its next order, all that a rank says carries this run's id."""

    run: int
    # The rules that are turned off.
    allow: Sequence[str] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Schedule(Message):
    """Under --dist-vary: one rank lags or leads, or all meet before they make or remove a path."""

    kind: Literal["behind", "ahead", "together"]
    # Who goes first. The rank that leads is the first of them, and the one that lags the last.
    order: Sequence[int] = ()


@dataclass(frozen=True)
class RunTest(Order):
    test: str
    next_test: str | None
    # How many of the test's ancestors, from the session down, the next test shares.
    shared_scopes: int
    shared_folder: str
    timeout: float
    # In place of the test, do the job that it has left in the shared folder.
    is_job: bool = False
    # For other plugins, by the name of their courier.
    parcels: Mapping[str, Any] = field(default_factory=dict)
    schedule: Schedule | None = None
    # pytest's, which would take each rank as long to work out as to make its three reports.
    location: Sequence[Any] = ()


@dataclass(frozen=True)
class LeaveScopes(Order):
    """Tear down the fixtures of all but the outermost `keep` scopes."""

    keep: int
    # The ranks are out of step, so any call would pair with the wrong one, or with none.
    alone: bool = False


@dataclass(frozen=True)
class CheckBackend(Order):
    """Find out, with all the other ranks, whether the default group still works."""


@dataclass(frozen=True)
class Stop(Order):
    """Finish the session, report what threads and finalizers still have to raise, and exit."""

    # The run's exit status so far.
    status: int = 0
    # The ranks are out of step, so calls may be stuck.
    alone: bool = False


@dataclass(frozen=True)
class Release(Message):
    """For the rank that serves the store, which stays until the others no longer need it."""


@dataclass(frozen=True)
class Unwind(Message):
    """For a rank whose test was interrupted: tear down its fixtures, alone or in step."""

    alone: bool


@dataclass(frozen=True)
class Probe(Message):
    """Where are you? A detailed answer adds the stack and the recent operations."""

    detailed: bool


@dataclass(frozen=True)
class BreakOff(Message):
    """For a rank that has been interrupted: make its waits raise, so that it notices."""

    # Also end the teardown of the fixture that it is in.
    cuts_teardown: bool = False


@dataclass(frozen=True)
class Watch(Message):
    """While another rank is held: answer once you wait for a call, or after a moment."""

    run: int
    # The ids of the rank's calls that need no other rank any more, here and below.
    complete: Sequence[int] = ()


@dataclass(frozen=True)
class Resume(Message):
    """For a rank that is held."""

    run: int
    complete: Sequence[int] = ()
    # Those that other ranks have read meanwhile.
    files: Sequence[str] = ()
    # Whether another rank was still asleep or at work.
    was_in_vain: bool = False
    # It ends the schedule, also for a rank that is not held.
    is_last: bool = False


@dataclass(frozen=True)
class Input(Message):
    line: str


# Host to controller


@dataclass(frozen=True)
class FromRank(Message):
    pool: int
    rank: int
    # The run that the rank was on; 0 before its first order.
    run: int
    message: Message


@dataclass(frozen=True)
class Started(Message):
    pid: int
    port: int


@dataclass(frozen=True)
class WentOn(Message):
    """The ranks begin the window's next test. All that follows belongs to that."""


@dataclass(frozen=True)
class Elapsed(Message):
    """How long the host has waited for a window's test. The controller may have been held up."""

    seconds: float


@dataclass(frozen=True)
class WindowClosed(Message):
    """They begin no more. It comes once for each window."""


@dataclass(frozen=True)
class Output(Message):
    stream: Literal["stdout", "stderr"]
    text: str


@dataclass(frozen=True)
class Stack(Message):
    """Outermost frame first."""

    frames: Sequence[Frame]
    stopped: bool
    # Here and below: the lines of the rank's journal that it has not sent as `Recorded`.
    journal: str = ""


@dataclass(frozen=True)
class Exited(Message):
    """`status` is negative for a signal, and None if the rank's host was lost."""

    status: int | None
    frames: Sequence[Frame] = ()
    journal: str = ""


# Rank to controller


@dataclass(frozen=True)
class Recorded(Message):
    """Some lines of a rank's journal."""

    journal: str


@dataclass(frozen=True)
class Ready(Message):
    pass


@dataclass(frozen=True)
class StartFailed(Message):
    details: str
    # Whether the rank was meeting its peers, so that their failure may be the cause.
    while_meeting: bool = False


@dataclass(frozen=True)
class Loaded(Message):
    """From a rank that was to leave a fork server behind."""

    # Why it has not.
    obstacle: str | None
    hazards: Hazards
    # After a trial: a checksum of each test's parameters.
    tests: Mapping[str, int]


@dataclass(frozen=True)
class Closing(Message):
    """What a rank that has been told to stop is waiting for, such as "exit handlers"."""

    what: str
    # Whether it has done with its groups and the store.
    has_let_go: bool = False


@dataclass(frozen=True)
class Overwrites(Message):
    """A file that a rank writes from the start as it ends, or has opened so at import."""

    path: str


@dataclass(frozen=True)
class JUnitRecord(Message):
    """A property of the suite, or an attribute of the test with this node id."""

    test: str | None
    name: str
    value: str


@dataclass(frozen=True)
class StopRequest(Message):
    """The session's `shouldfail` and `shouldstop`."""

    should_fail: str | None
    should_stop: str | None


@dataclass(frozen=True)
class Expectation(Message):
    """An xfail marker that applies. A rank tells of its own before anything can go wrong."""

    reason: str
    strict: bool = False
    # The names of the exception classes that it is limited to, if it is.
    raises: Sequence[str] | None = None


@dataclass(frozen=True)
class Holding(Message):
    """Whether the rank now has a fixture that outlives a test and has a teardown."""

    fixtures: bool


@dataclass(frozen=True)
class Raised(Message):
    """A result is on its way. Formatting a traceback can take seconds on a busy machine."""


PhaseOutcome = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "xpassed_strictly"]


@dataclass(frozen=True)
class PhaseResult(Message):
    """The part of a pytest report that the controller cannot work out for itself."""

    when: str
    outcome: PhaseOutcome
    start: float
    duration: float
    # In pytest's serialised form.
    longrepr: Any = None
    xfail_reason: str = ""
    # The names of the exception's class and its bases.
    raised: Sequence[str] = ()
    # What a subtest's report, or another plugin, adds to a plain report.
    extras: Mapping[str, Any] = field(default_factory=dict)
    subtest: str | None = None
    # Captured logs and the like, of this phase and those before it.
    sections: Sequence[tuple[str, str]] = ()
    # For a failure: the calls in which the exception arose, and all that the rank had issued.
    awaited: Sequence[Operation] = ()
    tally: Tally | None = None
    # Whether all that was raised came of such calls, or of the controller's interrupt.
    is_secondary: bool = False
    # Whether `pytest.xfail()` raised it.
    is_imperative: bool = False


@dataclass(frozen=True)
class Warned(Message):
    module: str
    category: str
    text: str
    file: str
    line: int


@dataclass(frozen=True)
class Snapshot(Message):
    """The text that a rank would accept for an inline snapshot."""

    file: str
    line: int
    text: str
    changed: bool


@dataclass(frozen=True)
class Finished(Message):
    """Passed phases travel here; any other result was sent when it happened."""

    results: Sequence[PhaseResult] = ()
    tally: Tally = field(default_factory=Tally)
    warnings: Sequence[Warned] = ()
    properties: Sequence[tuple[str, Any]] = ()
    snapshots: Sequence[Snapshot] = ()
    # Why this rank must not run another test.
    spoiled: str | None = None
    # Whether the backend may have refused a call, which can leave it unusable.
    refused: bool = False
    # After a failure: the lanes of the groups that it has not destroyed.
    groups: Sequence[str] | None = None
    journal: str = ""
    # Whether the rules need more of its calls than the tally has.
    needs_journal: bool = False
    parcels: Mapping[str, Any] = field(default_factory=dict)
    # In place of `results`, if each is no more than a phase, its start and its duration.
    times: Sequence[tuple[str, float, float]] = ()

    @property
    def passed(self) -> Sequence[PhaseResult]:
        plain = (PhaseResult(when, "passed", start, took) for when, start, took in self.times)
        return self.results or list(plain)


@dataclass(frozen=True)
class OtherThread(Message):
    """One that has communicated, waits for communication, or could still act."""

    name: str
    frames: Sequence[Frame]
    awaited: Sequence[int]
    can_act: bool


@dataclass(frozen=True)
class Position(Message):
    """The answer to a probe.

    `blocked` means that no thread can act until some communication completes; `waits` then lists,
    for each waiting thread and then each incomplete future, the operations that it needs. A
    finished rank is blocked on nothing.
    """

    clock: int
    phase: str
    blocked: bool
    waits: Sequence[Sequence[int]] = ()
    detailed: bool = False
    synchronizing: bool = False
    frames: Sequence[Frame] = ()
    tally: Tally = field(default_factory=Tally)
    operations: Sequence[Operation] = ()
    # Operations that later work on the device's stream queues behind: (issued, queued at).
    queued: Sequence[tuple[int, int]] = ()
    # Operations for which no wait has been seen to end.
    outstanding: Sequence[int] = ()
    # Whether a fixture of the test's own has a teardown to run.
    has_teardown: bool = False
    # The id of the call that the main thread waits for, with a timeout or without; else 0.
    awaited: int = 0
    journal: str = ""
    # Its coordinates in the mesh that it last used, as in "dp=1, tp=0".
    mesh: str = ""
    threads: Sequence[OtherThread] = ()
    # Why the main thread, or the rank as a whole, might go on by itself. In the third person.
    hindrance: str = ""
    is_asleep: bool = False
    # The keys that it has written to any store. None if it has children, which could write more.
    keys: Sequence[str] | None = None
    # How many cores its children and their children have lately kept busy.
    child_load: float = 0
    # The generators that it has drawn from, and that nothing but the plugin has seeded.
    unseeded: Sequence[str] = ()
    # Whether a KeyboardInterrupt is on its way out, as through a `finally`.
    is_interrupted: bool = False


FileVerb = Literal["read", "listed", "wrote", "made", "removed"]


@dataclass(frozen=True)
class FileUse(Message):
    verb: FileVerb
    path: str
    site: Frame
    # The rank's calls cut its test into stretches, which are counted from 0.
    stretch: int
    tally: Tally


@dataclass(frozen=True)
class Held(Message):
    """The schedule has stopped the rank: as the test begins, after a call or before a change."""

    stretch: int
    position: Position
    site: Frame | None = None
    after: Operation | None = None
    before: FileUse | None = None


@dataclass(frozen=True)
class Watched(Message):
    """The answer to `Watch`, with a position if the rank waits."""

    run: int
    position: Position | None
    # Seconds since the question: with all its threads asleep, and of processor time.
    slept: float = 0
    worked: float = 0


@dataclass(frozen=True)
class ShortestTimeout(Message):
    """Of the rank's calls and waits so far, under a schedule."""

    seconds: float


@dataclass(frozen=True)
class SpanBegan(Message):
    """For a trace: a thread enters a call, or a wait for one. `at` is the time of day."""

    thread: int
    at: float
    operation: Operation
    is_wait: bool


@dataclass(frozen=True)
class SpanEnded(Message):
    thread: int
    at: float


@dataclass(frozen=True)
class Parameters(Message):
    """Checksums of a test's parameters, and of all its siblings' in sorted order."""

    own: int
    siblings: int
    shown: str


@dataclass(frozen=True)
class TimeLimit(Message):
    """pytest-timeout's limit, counted from now. None lifts it."""

    seconds: float | None
    from_marker: bool = False


@dataclass(frozen=True)
class NeedInput(Message):
    pass


@dataclass(frozen=True)
class Paused(Message):
    """An IDE has stopped so many more of the rank's threads, or fewer."""

    threads: int


@dataclass(frozen=True)
class Logged(Message):
    """A formatted record, for the live log or the log file."""

    log: str
    phase: str
    text: str


@dataclass(frozen=True)
class Shown(Message):
    """Lines that pytest has written to its terminal."""

    text: str


@dataclass(frozen=True)
class ExitRequested(Message):
    """The test called pytest.exit(), or raised KeyboardInterrupt."""

    reason: str
    exit_status: int | None


@dataclass(frozen=True)
class Importing(Message):
    """Meant for the host, which has the module imported so that later ranks inherit it."""

    module: str
