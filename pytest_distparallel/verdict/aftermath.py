"""What ranks did outside any test: as wider fixtures ended, between tests, and as they exited."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_distparallel.outcomes import Fault
from pytest_distparallel.verdict.activities import Narrator
from pytest_distparallel.verdict.blame import blanket_excuse, excuse_for
from pytest_distparallel.verdict.diagnosis import tell_deaths
from pytest_distparallel.verdict.judging import Verdict, judge
from pytest_distparallel.verdict.longrepr import LongRepr
from pytest_distparallel.verdict.records import Ending, RankRecord, warnings_of
from pytest_distparallel.wire.messages import Expectation, Warned
from pytest_distparallel.wording import describe_exit, fold, name_ranks


@dataclass(frozen=True)
class Aftermath:
    """The teardown report of the test at hand tells of it, whatever that test's markers."""

    errors: tuple[Verdict, ...] = ()
    # Warnings that --dist-strict, or a filter, makes errors.
    crashes: tuple[str, ...] = ()
    # Our own warnings, which fail nothing, and those that the ranks recorded.
    notices: tuple[str, ...] = ()
    warnings: tuple[Warned, ...] = ()
    # Why ranks were replaced.
    reasons: tuple[str, ...] = ()

    def __add__(self, other: Aftermath) -> Aftermath:
        return Aftermath(*(ours + getattr(other, name) for name, ours in vars(self).items()))


def of_teardown(records: Sequence[RankRecord], ending: Ending, narrator: Narrator) -> Aftermath:
    """For ranks that left scopes together."""
    verdict = judge(records, ending, narrator, must_call=False)
    errors = (replace(verdict, when="teardown"),) if verdict.outcome == "failed" else ()
    return Aftermath(errors, warnings=warnings_of(records))


def news_since_interruption(
    before: Sequence[RankRecord],
    after: Sequence[RankRecord],
    killed: Collection[int],
    late: Expectation | None,
) -> list[RankRecord]:
    """What ranks that were cut short went on to say of their teardown, and nothing excuses."""
    news, earlier = [], {record.rank: record for record in before}
    for now in after:
        then = earlier[now.rank]
        failures = [f for f in now.failures[len(then.failures) :] if f.when == "teardown"]
        # A rank that died without having noticed the interrupt may have died of it.
        crashed = then.is_busy and now.is_unwinding and now.rank not in killed
        news.append(
            RankRecord(
                now.rank,
                results=tuple(f for f in failures if excuse_for(f, late) is None),
                exited=now.exited if crashed and blanket_excuse(now, late) is None else None,
            )
        )
    return news


def lost_teardowns(
    records: Sequence[RankRecord], killed: Collection[int], late: Expectation | None
) -> set[int]:
    """The killed ranks whose test had a fixture to tear down, with no xfail to cover that."""
    return {
        r.rank
        for r in records
        if r.rank in killed and r.position and r.position.has_teardown
        if blanket_excuse(r, late) is None
    }


def broken_teardowns(records: Sequence[RankRecord]) -> set[int]:
    return {r.rank for r in records if any(failure.is_secondary for failure in r.failures)}


def of_lone_teardown(records: Sequence[RankRecord], narrator: Narrator) -> Aftermath:
    """For ranks that were out of step, and whose calls were therefore refused."""
    longrepr = LongRepr()
    errors = [
        (r.rank, failure) for r in records for failure in r.failures if not failure.is_secondary
    ]
    longrepr.tell_failures(errors)
    tell_deaths(longrepr, deaths := {r.rank: r.exited for r in records if r.exited}, narrator)
    if not errors and not deaths:
        return Aftermath(warnings=warnings_of(records))
    fault = Fault.CRASHED if deaths else Fault.FAILED
    verdict = Verdict("failed", "teardown", longrepr.serialised(), fault=fault)
    return Aftermath((verdict,), warnings=warnings_of(records))


def of_unfinished_teardown(ranks: Collection[int]) -> Aftermath:
    text = (
        f"{name_ranks(ranks)} could not finish tearing down fixtures, as the ranks were out "
        "of step: an error there would go unseen"
    )
    return Aftermath(notices=(text,) if ranks else ())


def of_unchecked_calls(records: Sequence[RankRecord]) -> Aftermath:
    histories = [record.finished.history for record in records if record.finished]
    cut = next((history for history in histories if history and history.left_out), None)
    if cut is None:
        return Aftermath()
    text = f"the rules of communication saw only the first {len(cut.operations):,} calls of a rank"
    return Aftermath(notices=(text,))


def of_unforkable(reasons: Mapping[int, str]) -> Aftermath:
    return Aftermath(
        notices=tuple(
            f"{name_ranks(ranks)} will be spawned each time, not forked: {reason}"
            for reason, ranks in fold(reasons).items()
        )
    )


def of_deaths_between_tests(records: Sequence[RankRecord]) -> Aftermath:
    return Aftermath(
        crashes=tuple(
            f"{name_ranks(ranks)} died between tests ({how}); the ranks were replaced"
            for how, ranks in _deaths(records).items()
        )
    )


def of_exit(
    records: Sequence[RankRecord], killed: Collection[int], patience: float, narrator: Narrator
) -> Aftermath:
    """For ranks that were told to stop. Those in `killed` took longer than `patience`."""
    # A rank that was merely slow to give its memory back still ends with status 0.
    unclean = [r for r in records if not (r.exited and r.exited.status == 0 and r.finished)]
    crashed = [record for record in unclean if record.rank not in killed]
    stacks = {r.rank: narrator.stack(r.exited.frames) for r in crashed if r.exited}
    crashes = [
        f"{name_ranks(ranks)} died while shutting down: {how}\n{stacks[ranks[0]]}".rstrip()
        for how, ranks in _deaths(crashed).items()
    ]
    overdue = [record.rank for record in unclean if record.rank in killed]
    notice = (
        f"{name_ranks(overdue)} did not shut down within {patience:g} s and had to be "
        "killed: look for a non-daemon thread, an atexit handler or a stuck teardown"
    )
    raised = of_lone_teardown([replace(record, exited=None) for record in records], narrator)
    return raised + Aftermath(crashes=tuple(crashes), notices=(notice,) if overdue else ())


def _deaths(records: Sequence[RankRecord]) -> dict[str, list[int]]:
    return fold({r.rank: describe_exit(r.exited.status) for r in records if r.exited})
