"""The one decision on whether ranks may run another test, and if not, how they end.

A stuck collective cannot be cancelled on gloo or xccl, and device errors are sticky, so ranks are
replaced after a failure. Suites written for torchrun count on their groups lasting, so under
--dist-all ranks that all finished, with calls that pair up, are kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_distparallel.verdict.judging import Verdict
from pytest_distparallel.verdict.pairing import unpaired_lanes
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.wording import fold, name_ranks

FAILED = "the test failed"
ISOLATED = "the test has ranks of its own"
OUT_OF_STEP = "the test failed, and left the ranks out of step"

# Who looks after the ranks' state: our reset, an adopted class, or a suite written for torchrun.
Upkeep = Literal["reset", "class", "suite"]


@dataclass(frozen=True)
class Fate:
    """Ranks that are drained tear down their fixtures and exit; those that are killed have none.

    "check" puts the decision off until the ranks have tried their backend.
    """

    action: Literal["keep", "check", "drain", "kill"]
    # Why the ranks are replaced. Empty if no others take their place.
    reason: str = ""
    # Whether the ranks can still communicate as they tear down.
    in_step: bool = True


def decide(
    records: Sequence[RankRecord],
    verdict: Verdict | None = None,
    dismissal: str | None = None,
    upkeep: Upkeep = "reset",
) -> Fate:
    """`verdict` is that of the run just ended; `dismissal` a reason that is not the ranks' own."""
    if not all(record.ready for record in records):
        return Fate("kill", "they did not all start", in_step=False)
    failed = bool(verdict and verdict.fault)
    # After a pass, other harnesses go on whatever their ranks' books say.
    disorder = _absence(records) or (_drift(records) if failed or upkeep == "reset" else None)
    if verdict and failed:
        in_step = disorder is None and _hold_the_same_fixtures(records)
        if upkeep != "suite" or dismissal:
            reason = "the test failed as expected" if verdict.outcome == "xfailed" else FAILED
            return Fate("drain", reason, in_step)
        if not in_step:
            return Fate("drain", OUT_OF_STEP, in_step=False)
    if (objection := disorder or _spoilage(records) or dismissal) is not None:
        return Fate("drain", objection, in_step=disorder is None)
    # NCCL, for one, can refuse a call inside a batch that it then never closes.
    refused = any(record.finished and record.finished.refused for record in records)
    return Fate("check" if refused or failed else "keep")


def decide_after_check(records: Sequence[RankRecord], upkeep: Upkeep = "reset") -> Fate:
    if decide(records, upkeep=upkeep).action == "keep":
        return Fate("keep")
    cause = "a refusal" if upkeep == "reset" else "the failure"
    return Fate("drain", f"{cause} left the backend unusable", in_step=False)


def _absence(records: Sequence[RankRecord]) -> str | None:
    if dead := [record.rank for record in records if record.exited]:
        return f"{name_ranks(dead)} died"
    if busy := [record.rank for record in records if record.is_busy or record.exit_request]:
        return f"{name_ranks(busy)} did not finish"
    return None


def _drift(records: Sequence[RankRecord]) -> str | None:
    """Why ranks that all finished may be unable to go on communicating."""
    tallies = {record.rank: record.finished.tally for record in records if record.finished}
    if broken := [rank for rank, tally in tallies.items() if not tally.comparable]:
        return f"{name_ranks(broken)}: a wait raised, or calls could not be tracked"
    if len({tuple(tally.step) for tally in tallies.values()}) > 1:
        return "the ranks differ in how many groups they have made, or in which calls were refused"
    if unpaired_lanes(tallies):
        return "the ranks' calls did not pair up"
    return None


def _hold_the_same_fixtures(records: Sequence[RankRecord]) -> bool:
    return len({any(failure.when == "setup" for failure in r.failures) for r in records}) == 1


def _spoilage(records: Sequence[RankRecord]) -> str | None:
    spoiled = {r.rank: r.finished.spoiled for r in records if r.finished and r.finished.spoiled}
    return "; ".join(f"{name_ranks(ranks)}: {why}" for why, ranks in fold(spoiled).items()) or None
