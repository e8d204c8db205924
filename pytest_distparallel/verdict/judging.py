"""From what every rank did to the one result of a test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_distparallel.outcomes import REFUSED_FIELD, Fault, WrongResult
from pytest_distparallel.protocol.messages import Expectation, PhaseOutcome, PhaseResult, Snapshot
from pytest_distparallel.protocol.watching import Report, Settled
from pytest_distparallel.verdict import blame
from pytest_distparallel.verdict.explain.failure import explain, explain_start, tell_leftovers
from pytest_distparallel.verdict.explain.longrepr import LongRepr
from pytest_distparallel.verdict.explain.narrator import Narrator, skip_reason
from pytest_distparallel.verdict.records import Ending, RankRecord, Results, message_of
from pytest_distparallel.wording import DEADLOCK, count, describe_exit, fold, name_ranks


@dataclass(frozen=True)
class Cause:
    text: str
    # The names of its exception's class and of that one's bases.
    raised: Sequence[str] = ()

    @classmethod
    def of(cls, failure: PhaseResult) -> Cause:
        return cls(f"{''.join(failure.raised[:1])}: {message_of(failure)}", failure.raised)


@dataclass(frozen=True)
class Verdict:
    outcome: PhaseOutcome
    when: str = "call"
    # In pytest's serialised form.
    longrepr: Any = None
    xfail_reason: str = ""
    # Set for every failure of the ranks, expected or not.
    fault: Fault | None = None
    # Of a failure: each thing that went wrong by itself, and not as a result of another.
    causes: Sequence[Cause] = ()

    @classmethod
    def failure(cls, text: str, when: str = "call", fault: Fault = Fault.FAILED) -> Verdict:
        longrepr = LongRepr()
        longrepr.headline(text.partition("\n")[0].rstrip(":"))
        longrepr.tell(text)
        return cls("failed", when, longrepr.serialised(), fault=fault)

    def with_remark(self, text: str) -> Verdict:
        """For a failure: the same, with a last paragraph."""
        if not isinstance(self.longrepr, dict):
            return replace(self, longrepr=f"{self.longrepr}\n{text}")
        longrepr = LongRepr()
        longrepr.append(self.longrepr)
        longrepr.tell(text)
        return replace(self, longrepr=longrepr.serialised())

    @classmethod
    def of_teardown(cls, problems: Sequence[Verdict]) -> Verdict:
        """One error that tells of them all, since pytest has one report for a teardown."""
        longrepr = LongRepr()
        for problem in problems:
            longrepr.append(problem.longrepr)
        return cls("failed", "teardown", longrepr.serialised(), fault=problems[0].fault)


def judge(
    records: Sequence[RankRecord],
    ending: Ending,
    narrator: Narrator,
    late: Expectation | None = None,
    must_call: bool = True,
) -> Verdict:
    """`late` is a marker that no rank has. `must_call` is False for work with no call phase."""
    if must_call and (silent := [record.rank for record in records if _never_ran(record)]):
        return Verdict.failure(f"{name_ranks(silent)} never reported running the test")
    # What a rank said before it died as it may still counts.
    everyone = [*records, *ending.allowed_deaths]
    is_amiss = ending.kind != "finished" or ending.unpaired or ending.breaches
    if is_amiss or any(record.ended_badly for record in records):
        verdict = _judge_fault(records, ending, narrator, late, must_call)
        if verdict.outcome == "failed":
            return verdict
        # An excused teardown does not undo a strict marker's complaint about the call.
        got_through = not any(record.is_busy or record.broke_off for record in records)
        # Each rank took its call for a pass, but a breach is a failure that the marker can expect.
        calls = _judge_calls(everyone, late) if got_through and not ending.breaches else verdict
        if calls.outcome in ("failed", "xpassed_strictly"):
            return replace(calls, fault=verdict.fault)
    else:
        verdict = _judge_calls(everyone, late)
    if failed := [v for _, v in judge_subtests(records, late) if v.outcome == "failed"]:
        text = f"contains {count(len(failed), 'failed subtest')}"
        causes = [cause for subtest in failed for cause in subtest.causes]
        return Verdict("failed", "call", text, fault=failed[0].fault, causes=causes)
    return verdict


def _never_ran(record: RankRecord) -> bool:
    if record.is_busy or record.ended_badly or record.exit_request:
        return False
    return not any(r.when == "call" or r.outcome == "skipped" for r in record.phases)


def _judge_fault(
    records: Sequence[RankRecord],
    ending: Ending,
    narrator: Narrator,
    late: Expectation | None,
    must_call: bool,
) -> Verdict:
    found = blame.assign(records, late, ending)
    if refusal := _refusal_behind(records, ending, found):
        return refusal
    is_excused = not found.is_red and found.excuse is not None and ending.kind != "parameters"
    causes = found.expected if is_excused else found.unexpected
    longrepr = explain(records, ending, found, causes, narrator).serialised()
    when = "call" if found.deaths else _phase_at_fault(records, causes, must_call)
    # pytest makes no report of a call that was not to happen.
    when = "setup" if when == "call" and not must_call else when
    fault = Fault.CRASHED if found.deaths else _fault_of(causes, ending)
    if is_excused:
        return Verdict("xfailed", when, longrepr, found.excuse or "", fault)
    first = _first_causes(found, ending) or [Cause(longrepr["reprcrash"]["message"])]
    verdict = Verdict("failed", when, longrepr, fault=fault, causes=first)
    disagree = fault != Fault.CRASHED and all(_is_a_comparison(cause) for _, cause in causes)
    unseeded = sorted({name for r in records if r.position for name in r.position.unseeded})
    if disagree and unseeded and len(records) > 1 and ending.kind != "deadline":
        return verdict.with_remark(
            f"Nothing seeded {' or '.join(unseeded)}, so each rank drew its own random numbers."
        )
    return verdict


def _refusal_behind(
    records: Sequence[RankRecord], ending: Ending, found: blame.Blame
) -> Verdict | None:
    """A skip, if the device refused some ranks and the others only missed them."""
    refused = [
        (r.rank, phase) for r in records for phase in r.phases if REFUSED_FIELD in phase.extras
    ]
    has_own_fault = any(not found.may_follow(failure) for _, failure in found.unexpected)
    if found.deaths or ending.breaches or has_own_fault:
        return None
    return _skip(refused, len(records))


def _first_causes(found: blame.Blame, ending: Ending) -> list[Cause]:
    """Empty for a hang or an unmatched call, of which the headline tells."""
    if ending.breaches:
        # Wrong numbers, an error or a crash may well have come of them.
        hang = f"{DEADLOCK}; " * (ending.kind == "deadlock")
        return [Cause(hang + breach.headline) for breach in ending.breaches]
    return [
        *(Cause(f"rank {r} died: {describe_exit(d.status)}") for r, d in found.deaths.items()),
        *(Cause.of(failure) for _, failure in found.unexpected if not found.may_follow(failure)),
    ]


def _is_a_comparison(failure: PhaseResult) -> bool:
    return bool(failure.awaited) or not {"AssertionError", "Failed"}.isdisjoint(failure.raised)


def _judge_calls(records: Sequence[RankRecord], late: Expectation | None) -> Verdict:
    """For ranks that all got through the call phase, or skipped it."""
    if excused := [v for _, v in judge_subtests(records, None) if late and v.outcome == "failed"]:
        text = f"contains {count(len(excused), 'failed subtest')}"
        return Verdict("xfailed", "call", text, late.reason if late else "", excused[0].fault)
    proposed = {record.rank: record.finished.snapshots for record in records if record.finished}
    if conflict := _snapshot_conflict(proposed):
        return Verdict.failure(conflict)
    results = [(record.rank, result) for record in records for result in record.phases]
    calls = {result.outcome: result for _, result in reversed(results) if result.when == "call"}
    # A skip on another rank does not undo a pass that was not to happen.
    if strict := calls.get("xpassed_strictly"):
        return Verdict("xpassed_strictly", "call", strict.longrepr, strict.xfail_reason)
    if late and late.strict and calls.keys() - {"skipped"}:
        return Verdict("xpassed_strictly", longrepr=f"[XPASS(strict)] {late.reason}")
    if skip := _skip(results, len(records)):
        return skip
    if lenient := calls.get("xpassed"):
        return Verdict("xpassed", "call", lenient.longrepr, lenient.xfail_reason)
    return Verdict("xpassed", xfail_reason=late.reason) if late else Verdict("passed")


def judge_subtests(
    records: Sequence[RankRecord], late: Expectation | None
) -> list[tuple[PhaseResult, Verdict]]:
    """One verdict for each subtest, with one rank's result of it to serve as a model."""
    merged: dict[tuple[str, int], list[tuple[int, PhaseResult]]] = {}
    for record in records:
        seen: dict[str, int] = {}
        for result in record.results:
            if result.subtest is not None:
                seen[result.subtest] = occurrence = seen.get(result.subtest, 0) + 1
                merged.setdefault((result.subtest, occurrence), []).append((record.rank, result))
    return [(results[0][1], _judge_subtest(results, late)) for results in merged.values()]


def _judge_subtest(results: Results, late: Expectation | None) -> Verdict:
    causes = [(rank, r) for rank, r in results if r.outcome in ("failed", "xfailed")]
    if not causes:
        return _skip(results, len(results)) or Verdict("passed")
    longrepr = LongRepr()
    longrepr.tell_failures(causes)
    reasons = [blame.excuse_for(result, late) for _, result in causes]
    fault = _fault_of(causes, Ending("finished"))
    if None in reasons:
        own = [result for _, result in causes if not result.awaited] or [causes[0][1]]
        first = [Cause.of(result) for result in own]
        return Verdict("failed", "call", longrepr.serialised(), fault=fault, causes=first)
    return Verdict("xfailed", "call", longrepr.serialised(), reasons[0] or "", fault)


def _skip(results: Results, size: int) -> Verdict | None:
    skips = {rank: result for rank, result in reversed(results) if result.outcome == "skipped"}
    if not skips:
        return None
    first = skips[min(skips)]
    reasons = fold({rank: skip_reason(result.longrepr) for rank, result in skips.items()})
    text = "; ".join(
        reason if len(ranks) == size else f"{reason} ({name_ranks(ranks)})"
        for reason, ranks in reasons.items()
    )
    return Verdict("skipped", first.when, (*first.longrepr[:2], f"Skipped: {text}"))


def _fault_of(causes: Results, ending: Ending) -> Fault:
    if any(WrongResult.__name__ in result.raised for _, result in causes):
        return Fault.WRONG
    return Fault.HUNG if not causes and ending.kind in ("deadlock", "deadline") else Fault.FAILED


def _phase_at_fault(records: Sequence[RankRecord], causes: Results, must_call: bool) -> str:
    """As in pytest, a fixture's exception is an error of setup or teardown; the rest fail."""
    phases = {result.when for _, result in causes}
    if len(phases) != 1:
        return "call"
    if phases == {"teardown"}:
        # The reports before it will say that they passed.
        before = "call" if must_call else "setup"
        passed = all(
            any((p.when, p.outcome) == (before, "passed") for p in r.phases) for r in records
        )
        return "teardown" if passed else "call"
    return phases.pop()


def _snapshot_conflict(by_rank: Mapping[int, Sequence[Snapshot]]) -> str | None:
    places: dict[tuple[str, int], dict[str, list[int]]] = {}
    for rank, snapshots in by_rank.items():
        for snapshot in snapshots:
            texts = places.setdefault((snapshot.file, snapshot.line), {})
            texts.setdefault(snapshot.text, []).append(rank)
    for (file, line), texts in places.items():
        if len(texts) > 1:
            rows = [f"  {name_ranks(ranks)}: {text!r}" for text, ranks in texts.items()]
            return "\n".join([f"ranks disagree on the snapshot at {file}:{line}", *rows])
    return None


def judge_unmatched(records: Sequence[RankRecord], narrator: Narrator) -> Verdict:
    """For another harness's workers, whose exits with status 0 are no fault."""
    longrepr = LongRepr()
    tell_leftovers(longrepr, records, {}, narrator)
    return Verdict("failed", "call", longrepr.serialised(), fault=Fault.FAILED)


def judge_start(records: Sequence[RankRecord], patience: float, narrator: Narrator) -> Verdict:
    """For ranks that did not all come up. No xfail marker covers this."""
    died = any(record.exited and not record.start_failure for record in records)
    raised = any(record.start_failure for record in records)
    fault = Fault.CRASHED if died else Fault.FAILED if raised else Fault.HUNG
    longrepr = explain_start(records, patience, narrator).serialised()
    return Verdict("failed", "setup", longrepr, fault=fault)


def judge_watched(reports: Sequence[Report], own: Any = None) -> Verdict:
    """For a test whose watched processes are at fault. `own` is its own failure, serialised."""
    # What ended the test comes first.
    faults = sorted((r for r in reports if r.fault), key=lambda r: r.fault != Fault.HUNG)
    longrepr = LongRepr()
    for report in (*faults, *(report for report in reports if not report.fault)):
        longrepr.headline(report.headline, report.site)
        longrepr.tell(report.text)
    if isinstance(own, dict):
        longrepr.append(own)
    elif own:
        longrepr.tell(str(own))
    causes = [Cause(report.headline) for report in faults]
    return Verdict("failed", "call", longrepr.serialised(), "", Fault(faults[0].fault), causes)


def with_watched(
    own: Verdict, settled: Settled, records: Sequence[RankRecord], late: Expectation | None
) -> Verdict:
    """The verdict on a test whose ranks have started watched processes."""
    if not settled.faults:
        for report in settled.reports if own.outcome == "failed" else ():
            own = own.with_remark(f"In the processes that the ranks started, {report.text}")
        return own
    # After a hang, the ranks' own failures only follow from the end of those processes.
    is_hung = any(report.fault == Fault.HUNG for report in settled.faults)
    has_more = own.outcome == "failed" and not is_hung
    verdict = judge_watched(settled.reports, own.longrepr if has_more else None)
    excuses = [blame.blanket_excuse(record, late) for record in records]
    if None in excuses or has_more:
        return verdict
    return replace(verdict, outcome="xfailed", xfail_reason=excuses[0] or "")
