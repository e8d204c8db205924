"""What ranks did outside any test: as wider fixtures ended, between tests, and as they exited."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_distparallel.outcomes import Fault
from pytest_distparallel.protocol.messages import Expectation, Warned
from pytest_distparallel.protocol.stacks import users_line
from pytest_distparallel.verdict.blame import blanket_excuse, excuse_for
from pytest_distparallel.verdict.explain.failure import tell_deaths
from pytest_distparallel.verdict.explain.longrepr import LongRepr
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.judging import Verdict, judge
from pytest_distparallel.verdict.records import Ending, RankRecord, warnings_of
from pytest_distparallel.wording import describe_exit, fold, name_ranks


@dataclass(frozen=True)
class Aftermath:
    """The teardown report of the test at hand tells of it, whatever that test's markers."""

    errors: tuple[Verdict, ...] = ()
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
    tell_deaths(longrepr, deaths := [record for record in records if record.exited], narrator)
    if not errors and not deaths:
        return Aftermath(warnings=warnings_of(records))
    fault = Fault.CRASHED if deaths else Fault.FAILED
    verdict = Verdict("failed", "teardown", longrepr.serialised(), fault=fault)
    return Aftermath((verdict,), warnings=warnings_of(records))


def of_unfinished_teardown(ranks: Collection[int]) -> Aftermath:
    text = (
        f"{name_ranks(ranks)} could not finish tearing down fixtures, as the ranks were out of step"
    )
    return Aftermath(notices=(text,) if ranks else ())


def of_unforkable(reasons: Mapping[int, str]) -> Aftermath:
    return Aftermath(
        notices=tuple(
            f"{name_ranks(ranks)} will be spawned each time, not forked: {reason}"
            for reason, ranks in fold(reasons).items()
        )
    )


def of_deaths_between_tests(records: Sequence[RankRecord]) -> Aftermath:
    return _crashes(
        f"{name_ranks(ranks)} died between tests ({how}); the ranks were replaced"
        for how, ranks in _deaths(records).items()
    )


def of_exit(
    records: Sequence[RankRecord], killed: Collection[int], narrator: Narrator
) -> Aftermath:
    """For ranks that were told to stop."""
    unclean = [r for r in records if not (r.exited and r.exited.status == 0 and r.finished)]
    crashed = {record.rank: record for record in unclean if record.rank not in killed}
    texts = []
    for how, ranks in _deaths(list(crashed.values())).items():
        first = crashed[ranks[0]]
        stack = narrator.stack(first.exited.frames) if first.exited else ""
        step = f", in {first.closing.what}" if first.closing else ""
        texts.append(f"{name_ranks(ranks)} died while shutting down: {how}{step}\n{stack}".rstrip())
    raised = of_lone_teardown([replace(record, exited=None) for record in records], narrator)
    return raised + _crashes(texts)


def of_cuts(records: Sequence[RankRecord], why: str, narrator: Narrator) -> Aftermath:
    """For ranks that were killed in a teardown, or as they exited."""
    if not records:
        return Aftermath()
    text = f"{'; '.join(_at_work(records, narrator, 'had to be killed before the end of'))}: {why}"
    return Aftermath((Verdict.failure(text, "teardown", Fault.HUNG),))


def waiting_notice(records: Sequence[RankRecord], deadline: float, narrator: Narrator) -> str:
    work = "; ".join(_at_work(records, narrator, "to finish"))
    return f"waiting for {work}, for up to {deadline:g} s; a second Ctrl-C ends the wait"


def _at_work(records: Sequence[RankRecord], narrator: Narrator, verb: str) -> list[str]:
    def work_of(record: RankRecord) -> str:
        site = users_line(record.position.frames) if record.position else None
        what = record.closing.what if record.closing else "a teardown"
        if not record.closing and record.position and record.position.phase in ("setup", "call"):
            what = "a clean-up" if record.is_interrupted else "a call that cannot be interrupted"
        return f"{what} ({site.function}, {narrator.place(site)})" if site else what

    work = fold({record.rank: work_of(record) for record in records})
    return [f"{name_ranks(ranks)} {verb} {what}" for what, ranks in work.items()]


def _crashes(texts: Iterable[str]) -> Aftermath:
    return Aftermath(tuple(Verdict.failure(text, "teardown", Fault.CRASHED) for text in texts))


def _deaths(records: Sequence[RankRecord]) -> dict[str, list[int]]:
    return fold({r.rank: describe_exit(r.exited.status) for r in records if r.exited})
