"""From what every rank did to the one result of a test. Pure."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_distparallel.outcomes import Fault, WrongResult
from pytest_distparallel.verdict.activities import Narrator, fold, skip_reason
from pytest_distparallel.verdict.diagnosis import explain, tell_deaths
from pytest_distparallel.verdict.longrepr import LongRepr, Results, messages_of
from pytest_distparallel.verdict.records import Ending, RankRecord
from pytest_distparallel.verdict.wording import count, name_ranks
from pytest_distparallel.wire.messages import Exited, PhaseOutcome, PhaseResult, Snapshot

_LOST_PEER = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Broken pipe|Socket closed|Read error \["
    r"|remote process exited|communicator was aborted|Failed to recv, got 0 bytes"
)


@dataclass(frozen=True)
class Expectation:
    """An xfail marker that applies, as the controller sees it."""

    reason: str
    strict: bool
    # False if it names the exceptions that it expects.
    covers_everything: bool
    # Ranks apply the markers that they have. One added after collection is ours to apply.
    known_to_ranks: bool


@dataclass(frozen=True)
class Verdict:
    outcome: PhaseOutcome
    when: str = "call"
    # In pytest's serialised form.
    longrepr: Any = None
    xfail_reason: str = ""
    fault: Fault | None = None
    # Whether the ranks can be trusted with another test.
    healthy: bool = True

    @classmethod
    def failure(cls, text: str, when: str = "call") -> Verdict:
        longrepr = LongRepr()
        longrepr.headline(text.partition("\n")[0].rstrip(":"))
        longrepr.tell(text)
        return cls("failed", when, longrepr.serialised(), fault=Fault.FAILED, healthy=False)


def judge(
    records: Sequence[RankRecord],
    ending: Ending,
    narrator: Narrator,
    expectation: Expectation | None = None,
    must_call: bool = True,
) -> Verdict:
    """`must_call` is False for work that has no call phase, such as --setup-only."""
    failures = [(record.rank, result) for record in records for result in record.failures]
    deaths = {record.rank: record.exited for record in records if record.exited}
    if not failures and not deaths and ending.kind == "finished":
        return _judge_finished(records, expectation, must_call)
    causes = [(rank, r) for rank, r in failures if not _is_knock_on(r)]
    causes = causes if causes or deaths else failures
    longrepr = explain(records, ending, causes, deaths, narrator)
    fault = _fault_of(causes, deaths, ending)
    when = _phase_at_fault(records, causes, bool(deaths))
    reason = _excuse(causes, bool(deaths), expectation)
    outcome: PhaseOutcome = "failed" if reason is None else "xfailed"
    return Verdict(outcome, when, longrepr.serialised(), reason or "", fault, healthy=False)


def _is_knock_on(result: PhaseResult) -> bool:
    # Pipelining, for one, raises its own error from the backend's.
    from_torch = (
        text for text in messages_of(result) if text.startswith(("RuntimeError", "torch."))
    )
    return any(map(_LOST_PEER.search, from_torch))


def judge_subtests(
    records: Sequence[RankRecord], expectation: Expectation | None
) -> list[tuple[PhaseResult, Verdict]]:
    """One verdict for each subtest, with one rank's result of it to serve as a model."""
    merged: dict[tuple[str, int], list[tuple[int, PhaseResult]]] = {}
    for record in records:
        seen: dict[str, int] = {}
        for result in record.results:
            if result.subtest is not None:
                seen[result.subtest] = occurrence = seen.get(result.subtest, 0) + 1
                merged.setdefault((result.subtest, occurrence), []).append((record.rank, result))
    return [(results[0][1], _judge_subtest(results, expectation)) for results in merged.values()]


def _judge_subtest(results: Results, expectation: Expectation | None) -> Verdict:
    causes = [(rank, r) for rank, r in results if r.outcome in ("failed", "xfailed")]
    if not causes:
        return _skip(results, len(results)) or Verdict("passed")
    longrepr = LongRepr()
    longrepr.tell_failures(causes)
    reason = _excuse(causes, False, expectation)
    fault = _fault_of(causes, {}, Ending("finished"))
    return Verdict(
        "failed" if reason is None else "xfailed",
        "call",
        longrepr.serialised(),
        reason or "",
        fault,
    )


def _judge_finished(
    records: Sequence[RankRecord], expectation: Expectation | None, must_call: bool
) -> Verdict:
    results = [(record.rank, result) for record in records for result in record.phases]
    ran = {rank for rank, r in results if r.when == "call" or r.outcome == "skipped"}
    if must_call and (silent := {record.rank for record in records} - ran):
        return Verdict.failure(f"{name_ranks(silent)} never reported running the test")
    late = expectation if expectation and not expectation.known_to_ranks else None
    failed = [v for _, v in judge_subtests(records, None) if v.outcome == "failed"]
    if failed:
        text = f"contains {count(len(failed), 'failed subtest')}"
        outcome: PhaseOutcome = "xfailed" if late else "failed"
        reason = late.reason if late else ""
        return Verdict(outcome, "call", text, reason, failed[0].fault, healthy=False)
    proposed = {record.rank: record.finished.snapshots for record in records if record.finished}
    if conflict := _snapshot_conflict(proposed):
        return Verdict.failure(conflict)
    if skip := _skip(results, len(records)):
        return skip
    for outcome in ("xpassed_strictly", "xpassed"):
        if found := [result for _, result in results if result.outcome == outcome]:
            return Verdict(outcome, "call", found[0].longrepr, found[0].xfail_reason)
    if late and late.strict:
        return Verdict("xpassed_strictly", longrepr=f"[XPASS(strict)] {late.reason}")
    return Verdict("xpassed", xfail_reason=late.reason) if late else Verdict("passed")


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


def _excuse(causes: Results, died: bool, expectation: Expectation | None) -> str | None:
    """The xfail reason that covers a failure, if one does."""
    unexpected = any(result.outcome == "failed" for _, result in causes)
    # Ranks that have the marker and still report a failure have found that it does not apply.
    overruled = unexpected and expectation is not None and expectation.known_to_ranks
    if expectation and expectation.covers_everything and not overruled:
        return expectation.reason
    return causes[0][1].xfail_reason if causes and not unexpected and not died else None


def _fault_of(causes: Results, deaths: Mapping[int, Exited], ending: Ending) -> Fault:
    if deaths:
        return Fault.CRASHED
    if any(WrongResult.__name__ in result.raised for _, result in causes):
        return Fault.WRONG
    return Fault.HUNG if not causes and ending.kind in ("deadlock", "deadline") else Fault.FAILED


def _phase_at_fault(records: Sequence[RankRecord], causes: Results, died: bool) -> str:
    """As in pytest, a fixture's exception is an error of setup or teardown; the rest fail."""
    phases = {result.when for _, result in causes}
    if died or len(phases) != 1:
        return "call"
    if phases == {"teardown"}:
        passed = (
            any(r.when == "call" and r.outcome == "passed" for r in x.phases) for x in records
        )
        return "teardown" if all(passed) else "call"
    return phases.pop()


def judge_start(records: Sequence[RankRecord], patience: float, narrator: Narrator) -> Verdict:
    """For ranks that did not all come up. No xfail marker covers this."""
    longrepr = LongRepr()
    errors = {record.rank: record.start_failure for record in records if record.start_failure}
    deaths = {r.rank: r.exited for r in records if r.exited and r.rank not in errors}
    causes = {rank: text for rank, text in errors.items() if not _LOST_PEER.search(text)}
    for text, ranks in fold(causes if causes or deaths else errors).items():
        title = f"{name_ranks(ranks)} could not start"
        marked = [line[1:] for line in text.splitlines() if line.startswith("E   ")]
        longrepr.headline(f"{title}: {(marked or text.strip().splitlines())[-1].strip()}")
        longrepr.tell(f"{title}:\n{text.rstrip()}")
    if deaths:
        longrepr.tell("the ranks could not start")
        tell_deaths(longrepr, deaths, narrator)
    if not errors and not deaths:
        waiting = [record for record in records if not record.ready]
        title = (
            f"timeout: {name_ranks(r.rank for r in waiting)} did not start within {patience:.0f} s"
        )
        longrepr.headline(title)
        longrepr.tell(title)
        longrepr.tell(narrator.stacks(waiting))
    fault = Fault.CRASHED if deaths else Fault.FAILED if errors else Fault.HUNG
    return Verdict("failed", "setup", longrepr.serialised(), fault=fault, healthy=False)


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
