"""A run in flight, and the step that decides how long to go on waiting for it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.verdict import blame, deadlock, may_die, teardown
from pytest_distparallel.verdict.explain import stall
from pytest_distparallel.verdict.findings import Breach
from pytest_distparallel.verdict.holds import Holds
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.rules.checking import breaches_in

_LONGEST_SLEEP = 0.2
_SHORTEST_SLEEP = 0.02
# Just after a failure, when the other ranks are about to stop.
_FAILURE_PROBE_INTERVAL = 0.04
# Once the verdict is settled: for ranks that compute, and for those that report or wait. A rank
# that is at work on a teardown has until the deadline.
_PEER_GRACE = 1.25
_TEARDOWN_GRACE = 5.0
# How long a rank that was at a prompt keeps the terminal while it runs a command.
_PROMPT_GRACE = 0.5
ANSWER_PATIENCE = 0.75
STACK_PATIENCE = 3.0
# After so long without a sign of progress, the user is told what the ranks are doing.
QUIET_PATIENCE = 10.0
# A store's answer, a future's callback or the news of a death may be on its way, unseen by probes.
_LEAST_UNSEEN_STALL = 1.0
# True of the process, whichever run it is on.
_LASTING = (m.Exited, m.Holding, m.Paused, m.Stack)


@dataclass(frozen=True)
class Limits:
    default_timeout: float
    stall: float | None = None
    # From the world marker, and from --dist-timeout.
    test_timeout: float | None = None
    run_timeout: float | None = None

    def deadline(self, other: m.TimeLimit | None = None) -> float:
        """The test's own limit, else pytest-timeout's, else the run's.

        A shorter one of the run's wins over pytest-timeout's, unless that came from a marker.
        """
        if self.test_timeout or other is None or other.seconds is None:
            return self.test_timeout or self.run_timeout or self.default_timeout
        return min(other.seconds, math.inf if other.from_marker else self.run_timeout or math.inf)

    def around_the_test(self) -> Limits:
        """For starting and retiring ranks, which one test's haste must not cut short."""
        usual = replace(self, test_timeout=None).deadline()
        return replace(self, test_timeout=max(usual, self.deadline()))


@dataclass(frozen=True)
class Clock:
    """Counts only the time during which the controller was listening."""

    read_at: float
    # When the controller means to be back. If it comes later, it was suspended or at a prompt.
    wake_at: float
    elapsed: float = 0

    def at(self, now: float) -> Clock:
        return Clock(now, now, self.elapsed + min(now, self.wake_at) - self.read_at)

    def sleeping(self, seconds: float) -> Clock:
        sleep = min(max(seconds, _SHORTEST_SLEEP), _LONGEST_SLEEP)
        return Clock(self.read_at, self.read_at + sleep, self.elapsed)


@dataclass(frozen=True)
class Run:
    """One order to the ranks of a pool. Its times are on its own clock."""

    order: m.Order
    records: tuple[RankRecord, ...]
    limits: Limits
    clock: Clock
    # An xfail marker that was added too late for the ranks to have it.
    late: m.Expectation | None = None
    may_die: frozenset[int] = frozenset()
    # Those that did. They are no longer among the records.
    allowed_deaths: tuple[RankRecord, ...] = ()
    # Under a schedule of --dist-vary's.
    holds: Holds | None = None

    # Since when some rank has failed, and since when the verdict has been settled.
    failed_at: float | None = None
    settled_at: float | None = None
    probed_at: float = 0
    # The ranks that owe an answer to the last probe. None once the answers have been looked at.
    unanswered: frozenset[int] | None = None
    # The ranks' counts of events while all of them have been blocked, and since when.
    standstill: tuple[int, ...] | None = None
    standstill_at: float = 0
    # Since when each wait, and the ranks' counts of events, have been as they are now.
    unchanged: Mapping[object, float] = field(default_factory=dict)
    # When a rank last told of a child at work.
    child_worked_at: float = -math.inf
    # When the ranks were asked why that is so long. Infinite once the user has been told.
    asked_why_at: float | None = None
    has_told_of_teardown: bool = False
    prompted: tuple[int, float] = (0, -math.inf)
    # A deadline that passed while only the host was listening.
    missed_deadline: float | None = None

    # Once this is set, what is left is to find out where the ranks are.
    ending: Ending | None = None
    ended_at: float = 0
    # The signal for a stack can wake a rank, so the verdict rests on the records from before it.
    before_signal: tuple[RankRecord, ...] | None = None

    @property
    def evidence(self) -> Sequence[RankRecord]:
        records: Sequence[RankRecord] = self.records
        if self.before_signal is not None:
            then = {record.rank: record for record in self.before_signal}
            records = [
                replace(
                    then[r.rank], stack=r.stack, exited=r.exited, journal=r.journal, unsent=r.unsent
                )
                for r in records
            ]
        return may_die.among_survivors(records, self.allowed_deaths)

    def breaches(self) -> list[Breach]:
        everyone = sorted((*self.records, *self.allowed_deaths), key=lambda record: record.rank)
        return breaches_in(everyone, self.order.allow)


@dataclass(frozen=True)
class Step:
    """What to do next. Unless the run is over, step again on any event, or at its wake-up."""

    run: Run
    is_over: bool = False
    probe: Sequence[int] = ()
    detailed: bool = False
    dump_stacks: Sequence[int] = ()
    # The rank whose debugger is to get a line from the terminal.
    prompt: int | None = None
    # The records from which to tell the user of a standstill.
    notice: Sequence[RankRecord] = ()
    # Those of the ranks whose teardown the user is to hear that we are waiting for.
    slow_teardowns: Sequence[RankRecord] = ()


def step(run: Run, events: Iterable[m.FromRank], now: float) -> Step:
    clock = run.clock.at(now)
    run = hear(run, events, replace(clock, elapsed=run.clock.elapsed) if _is_paused(run) else clock)
    if _is_paused(run) and run.ending is None:
        return _sleep(replace(run, standstill=None), _LONGEST_SLEEP)
    return _wait(run) if run.ending is None else _locate(run, run.ending)


def call_off(run: Run) -> Run:
    """For a test that is known to have failed, by something that its ranks cannot see."""
    return run if run.ending else _to_be_located(run, Ending("settled"))


def hear(run: Run, events: Iterable[m.FromRank], clock: Clock) -> Run:
    records = {record.rank: record for record in run.records}
    unanswered = run.unanswered
    for event in events:
        rank, message = event.rank, event.message
        if unanswered and isinstance(message, m.Position | m.Exited):
            unanswered -= {rank}
        if isinstance(message, m.Elapsed) and event.run == run.order.run:
            clock = replace(clock, elapsed=max(clock.elapsed, message.seconds))
            # The controller itself might have slept through so much.
            missed = _passed_deadline(run, records.values(), message.seconds - _LONGEST_SLEEP)
            run = replace(run, missed_deadline=run.missed_deadline or missed)
        elif rank in records and (event.run == run.order.run or isinstance(message, _LASTING)):
            records[rank] = records[rank].hearing(message)
            if isinstance(message, m.TimeLimit) and not run.limits.test_timeout:
                records[rank] = replace(records[rank], timed_from=clock.elapsed)
            if isinstance(message, m.Position) and stall.has_busy_child(message):
                run = replace(run, child_worked_at=clock.elapsed)
    if run.may_die and (dead := may_die.allowed_deaths(list(records.values()), run.may_die)):
        allowed_deaths = (*run.allowed_deaths, *(records.pop(record.rank) for record in dead))
        run = replace(run, allowed_deaths=allowed_deaths, standstill=None)
    return replace(run, records=tuple(records.values()), unanswered=unanswered, clock=clock)


def _is_paused(run: Run) -> bool:
    """While an IDE holds a rank that is at work, no time passes."""
    return any(record.paused_threads and record.is_busy for record in run.records)


def _wait(run: Run) -> Step:
    if ending := _interruption(run.records):
        return _end(run, ending)
    if not any(record.is_busy for record in run.records):
        return _end(run, _once_all_are_done(run))
    if asking := [r.rank for r in run.records if r.needs_input and not r.exited]:
        return _serve_debugger(run, asking)
    now = run.clock.elapsed
    tearing_down = [r for r in run.records if teardown.is_tearing_down(r, run.order)]
    if any(record.ended_badly for record in run.records):
        grace, since = _grace(run), None if tearing_down else run.settled_at
        run = replace(
            run,
            failed_at=now if run.failed_at is None else run.failed_at,
            settled_at=None if grace is None else now if since is None else since,
        )
        if grace is not None and run.settled_at is not None and now - run.settled_at > grace:
            return _end(run, Ending("settled"))
    ending_for = now - (run.failed_at or 0)
    is_ending = run.failed_at is not None or not isinstance(run.order, m.RunTest)
    has_deadline = run.settled_at is None or (tearing_down and ending_for > _TEARDOWN_GRACE)
    if has_deadline and (deadline := _passed_deadline(run, run.records, now)):
        return _end(run, Ending("deadline", deadline))
    is_slow = is_ending and ending_for > teardown.NOTICE_AFTER
    if is_slow and tearing_down and not run.has_told_of_teardown:
        told = _sleep(replace(run, has_told_of_teardown=True), 0)
        return replace(told, slow_teardowns=tearing_down)
    if run.unanswered == frozenset():
        run, ending = _look_at_positions(replace(run, unanswered=None))
        if ending:
            return _end(run, ending)
    return _watch_quiet(run) or _probe_if_due(run)


def _watch_quiet(run: Run) -> Step | None:
    """Find out why ranks have stood still for long with no proof of a deadlock, and say so."""
    now = run.clock.elapsed
    if run.asked_why_at is None:
        if now - min(run.unchanged.values(), default=now) < QUIET_PATIENCE:
            return None
        return _probe(replace(run, asked_why_at=now), True, _LONGEST_SLEEP)
    if now - run.asked_why_at < ANSWER_PATIENCE:
        return None
    if run.breaches():
        return _end(run, Ending("settled"))
    silent = {r.rank for r in run.records if not (r.position and r.position.detailed)}
    records = [replace(r, position=None) if r.rank in silent else r for r in run.evidence]
    # Any peer may be waiting for that child's rank: a wait for a lock or a file cannot be seen.
    if now - run.child_worked_at < QUIET_PATIENCE or not stall.looks_stuck(records):
        # The signs are kept, since none is noted while a rank owes an answer.
        unchanged = dict.fromkeys(run.unchanged, now)
        return _sleep(replace(run, asked_why_at=None, unchanged=unchanged), 0)
    return replace(_sleep(replace(run, asked_why_at=math.inf), 0), notice=records)


def _note_progress(run: Run) -> Run:
    positions = {r.rank: r.position for r in run.records if r.position and not r.exited}
    signs: list[object] = [(rank, p.awaited) for rank, p in positions.items() if p.awaited]
    signs.append(str([position.clock for position in positions.values()]))
    now = run.clock.elapsed
    return replace(run, unchanged={sign: run.unchanged.get(sign, now) for sign in signs})


def _interruption(records: Sequence[RankRecord]) -> Ending | None:
    if any(record.exit_request for record in records):
        return Ending("exit")
    stated = [record.parameters for record in records if record.parameters]
    if len({p.siblings for p in stated}) == 1 and len({p.own for p in stated}) > 1:
        return Ending("parameters")
    return None


def _grace(run: Run) -> float | None:
    """How long the ranks at work get. None while one of them could still change the verdict."""
    records, order = run.records, run.order
    found = blame.assign(records, run.late, None)
    busy = [record for record in records if record.is_busy]
    if not found.is_red:
        is_covered = all(blame.blanket_excuse(r, run.late) is not None for r in records)
        # A strict marker may yet find that every call passed, and none covers a wider fixture.
        if not is_covered or not any(record.broke_off for record in records):
            return None
        if any(record.holds_fixtures for record in busy):
            return None
    elif not found.unexcused and all(result.awaited for _, result in found.unexpected):
        # The news of a death can come later than the errors that it causes.
        return _TEARDOWN_GRACE
    winding_up = any(
        r.failures or r.is_reporting or (r.position and r.position.phase == "teardown")
        for r in busy
    )
    return _TEARDOWN_GRACE if winding_up or not isinstance(order, m.RunTest) else _PEER_GRACE


def _once_all_are_done(run: Run) -> Ending:
    return Ending("deadline", run.missed_deadline) if run.missed_deadline else Ending("finished")


def _passed_deadline(run: Run, records: Iterable[RankRecord], now: float) -> float | None:
    # Ranks that take turns need longer, through no fault of the test's.
    elapsed = now - (run.holds.seconds if run.holds else 0)
    for record in records:
        deadline = run.limits.deadline(record.time_limit)
        if record.is_busy and elapsed - record.timed_from > deadline:
            return deadline
    return None


def _look_at_positions(run: Run) -> tuple[Run, Ending | None]:
    living = [record for record in run.evidence if not record.exited]
    positions = {r.rank: r.position for r in living if r.position and r.position.blocked}
    if len(positions) < len(living):
        return replace(run, standstill=None), None
    counts = tuple(position.clock for position in positions.values())
    if counts == run.standstill:
        if run.settled_at is not None:
            return run, Ending("settled")
        if not all(position.detailed for position in positions.values()):
            return run, None
        if stuck := deadlock.stuck_operations(_trusting_failed_ranks(positions, living)):
            is_seen = all(call.number for call in stuck.values()) and not run.allowed_deaths
            if is_seen or run.clock.elapsed - run.standstill_at >= _LEAST_UNSEEN_STALL:
                return run, Ending("deadlock", stuck=stuck)
            return run, None
        if run.breaches():
            return run, Ending("settled")
    # A new standstill, or a long transfer. Details are costly, so they are not asked for at once.
    return replace(run, standstill=counts, standstill_at=run.clock.elapsed), None


def _trusting_failed_ranks(
    positions: Mapping[int, m.Position], records: Sequence[RankRecord]
) -> dict[int, m.Position]:
    """A wait that raised spoils a rank's counts, but one that is done makes no more calls."""
    return {
        record.rank: replace(position, tally=replace(position.tally, comparable=True, broken=None))
        if record.finished and record.failures
        else position
        for record, position in zip(records, positions.values(), strict=True)
    }


def _probe_if_due(run: Run) -> Step:
    now = run.clock.elapsed
    # After a failure a standstill is no surprise, and need not be watched for long.
    stall = run.limits.stall if run.failed_at is None else 0
    interval = min(_LONGEST_SLEEP, (run.limits.stall or math.inf) / 2)
    if run.failed_at is not None and now - run.failed_at < _PEER_GRACE:
        interval = _FAILURE_PROBE_INTERVAL
    if stall is None or run.unanswered:
        return _sleep(run, interval)
    if (due_in := max(run.probed_at, run.failed_at or 0) + interval - now) > 0:
        return _sleep(run, due_in)
    has_stood = run.standstill is not None and now - run.standstill_at >= stall
    is_asking_why = run.asked_why_at not in (None, math.inf)
    return _probe(
        _note_progress(run), is_asking_why or (has_stood and run.settled_at is None), interval
    )


def _probe(run: Run, detailed: bool, sleep: float) -> Step:
    """Ask every rank where it is, except those that still owe an answer."""
    owing = run.unanswered or frozenset()
    asked = [r.rank for r in run.records if not r.exited and r.rank not in owing]
    run = replace(
        run,
        probed_at=run.clock.elapsed,
        unanswered=owing.union(asked),
        clock=run.clock.sleeping(sleep),
    )
    return Step(run, probe=asked, detailed=detailed)


def _sleep(run: Run, seconds: float) -> Step:
    return Step(replace(run, clock=run.clock.sleeping(seconds)))


def _serve_debugger(run: Run, asking: Sequence[int]) -> Step:
    """Give one rank the terminal. No deadline or grace passes while any rank is at a prompt."""
    now, (last, when) = run.clock.elapsed, run.prompted
    if last not in asking and now - when <= _PROMPT_GRACE:
        return _sleep(run, _PROMPT_GRACE)
    rank = last if last in asking else asking[0]
    records = tuple(replace(r, needs_input=False) if r.rank == rank else r for r in run.records)
    run = replace(run, records=records, prompted=(rank, now), standstill=None, settled_at=None)
    return Step(replace(run, unchanged={}), prompt=rank)


def _end(run: Run, ending: Ending) -> Step:
    if ending.kind == "deadlock" or (
        ending.kind == "finished" and not any(record.ended_badly for record in run.records)
    ):
        ending = _with_findings(ending, run)
        if ending.kind == "deadlock" or not (
            ending.unpaired or ending.breaches or run.allowed_deaths
        ):
            return Step(replace(run, ending=ending), is_over=True)
    return _locate(_to_be_located(run, ending), ending)


def _to_be_located(run: Run, ending: Ending) -> Run:
    records = tuple(replace(record, position=None) for record in run.records)
    return replace(run, records=records, ending=ending, ended_at=run.clock.elapsed)


def _with_findings(ending: Ending, run: Run) -> Ending:
    allow = run.order.allow
    unpaired = "unmatched-call" not in allow and blame.has_unpaired_calls(run.evidence)
    return replace(
        ending,
        unpaired=unpaired,
        breaches=run.breaches(),
        allow=allow,
        allowed_deaths=run.allowed_deaths,
    )


def _answer_patience(run: Run, ending: Ending) -> float:
    # Only its answer can show that a rank is held up by a peer whose failure was expected.
    has_xfail = run.late or any(record.expectation or record.failures for record in run.records)
    return _TEARDOWN_GRACE if ending.kind == "deadline" and has_xfail else ANSWER_PATIENCE


def _locate(run: Run, ending: Ending) -> Step:
    """Find out in detail where every rank is, by a signal if it does not answer."""
    waited = run.clock.elapsed - run.ended_at
    lost = [r for r in run.evidence if not (r.exited or (r.position and r.position.detailed))]
    if run.before_signal is not None:
        if waited < STACK_PATIENCE and any(r.is_busy and not r.stack for r in lost):
            return _sleep(run, STACK_PATIENCE - waited)
    elif lost and waited < (allowed := _answer_patience(run, ending)):
        # An answer that was already on its way lacks the details.
        if any(record.rank not in (run.unanswered or ()) for record in lost):
            return _probe(run, True, allowed - waited)
        return _sleep(run, allowed - waited)
    elif silent := [record.rank for record in lost if record.is_busy]:
        run = replace(run, before_signal=run.records, ended_at=run.clock.elapsed)
        return replace(_sleep(run, STACK_PATIENCE), dump_stacks=silent)
    evidence = run.evidence
    if ending.kind in ("settled", "deadline") and not any(r.is_busy for r in evidence):
        ending = _once_all_are_done(run)
    return Step(replace(run, ending=_with_findings(ending, run)), is_over=True)
