"""The one decision on whether ranks may run another test, and if not, how they end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_distparallel.verdict.activities import fold
from pytest_distparallel.verdict.judging import Verdict
from pytest_distparallel.verdict.pairing import unpaired_lanes
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.wording import name_ranks

FAILED = "the test failed"
ISOLATED = "the test has ranks of its own"


@dataclass(frozen=True)
class Fate:
    """Ranks that are drained tear down their fixtures and exit; those that are killed have none.

    "check" puts the decision off until the ranks have tried a collective.
    """

    action: Literal["keep", "check", "drain", "kill"]
    # Why the ranks are replaced. Empty if no others take their place.
    reason: str = ""
    # Whether the ranks can still communicate as they tear down.
    in_step: bool = True


def decide(
    records: Sequence[RankRecord], verdict: Verdict | None = None, dismissal: str | None = None
) -> Fate:
    """`verdict` is that of the run just ended; `dismissal` a reason that is not the ranks' own."""
    if not all(record.ready for record in records):
        return Fate("kill", "they did not all start", in_step=False)
    disorder = _disorder(records)
    if verdict and verdict.fault:
        reason = "the test failed as expected" if verdict.outcome == "xfailed" else FAILED
        return Fate("drain", reason, in_step=disorder is None and _failed_in_step(records))
    if (objection := disorder or _spoilage(records) or dismissal) is not None:
        return Fate("drain", objection, in_step=disorder is None)
    # NCCL, for one, can refuse a call inside a batch that it then never closes.
    refused = any(record.finished and record.finished.refused for record in records)
    return Fate("check" if refused else "keep")


def decide_after_check(records: Sequence[RankRecord]) -> Fate:
    if decide(records).action == "keep":
        return Fate("keep")
    return Fate("drain", "a refusal left the backend unusable", in_step=False)


def _disorder(records: Sequence[RankRecord]) -> str | None:
    """Why the ranks cannot go on communicating, if they cannot."""
    if dead := [record.rank for record in records if record.exited]:
        return f"{name_ranks(dead)} died"
    if busy := [record.rank for record in records if record.is_busy or record.exit_request]:
        return f"{name_ranks(busy)} did not finish"
    tallies = {record.rank: record.finished.tally for record in records if record.finished}
    if broken := [rank for rank, tally in tallies.items() if not tally.comparable]:
        return f"{name_ranks(broken)}: a wait raised, or the ranks were renumbered"
    if len({tuple(tally.step) for tally in tallies.values()}) > 1:
        return "the ranks differ in how many groups they have made, or in which calls were refused"
    return None


def _failed_in_step(records: Sequence[RankRecord]) -> bool:
    """Whether their calls pair up, and they hold the same fixtures."""
    tallies = {record.rank: record.finished.tally for record in records if record.finished}
    in_setup = {any(failure.when == "setup" for failure in r.failures) for r in records}
    return len(in_setup) == 1 and not unpaired_lanes(tallies)


def _spoilage(records: Sequence[RankRecord]) -> str | None:
    spoiled = {r.rank: r.finished.spoiled for r in records if r.finished and r.finished.spoiled}
    return "; ".join(f"{name_ranks(ranks)}: {why}" for why, ranks in fold(spoiled).items()) or None
