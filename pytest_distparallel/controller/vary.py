"""--dist-vary: the runs of one test, and which of them is reported.

What a variation's seed does to a rank is in rank/variation.py, and its schedule is carried out by
verdict/holds.py.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_distparallel.controller.plan import Plan
from pytest_distparallel.controller.work import Attempt
from pytest_distparallel.options import Options
from pytest_distparallel.protocol.messages import Schedule, Warned
from pytest_distparallel.rank import variation
from pytest_distparallel.verdict.explain.holds import explain
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.holds import may_have_caused_a_timeout
from pytest_distparallel.verdict.records import warnings_of


def plans(plan: Plan, options: Options) -> list[Plan]:
    """One for each run of a test."""
    # The ranks of a variation that shares its fork servers are cheap to start, and many to keep.
    kept = variation.HASH_ORDERS if plan.kind.upkeep == "reset" else options.vary
    return [
        replace(plan, kind=replace(plan.kind, variation=seed), isolate=plan.isolate or i >= kept)
        for i, seed in enumerate(variation.seeds(options.seed, options.vary))
    ] or [plan]


def run(
    plans: Sequence[Plan],
    attempt: Callable[[Plan, Schedule | None], Attempt],
    must_stop: Callable[[], object],
    narrator: Narrator,
) -> Attempt:
    """The first that fails, as expected or not. Else one that ran, if any did."""
    attempts, doubts = [], []
    for number, plan in enumerate(plans, 1):
        seed = plan.kind.variation
        chosen = attempt(plan, None if seed is None else variation.schedule(seed, plan.kind.size))
        if _is_in_doubt(chosen) and not must_stop():
            chosen = attempt(plan, None)
            doubts += [] if chosen.verdict.fault else [_not_counted(seed)]
        attempts.append(chosen)
        verdict = chosen.verdict
        if seed is None or not chosen.records:
            break
        if verdict.fault:
            if chosen.holds and (text := explain(chosen.holds, chosen.records, narrator)):
                verdict = verdict.with_remark(text)
            repeats = "may repeat" if _ran_freely(chosen) else "repeats"
            remark = (
                f"This was variation {number} of {len(plans)}: --dist-seed={seed} {repeats} it."
            )
            chosen = replace(chosen, verdict=verdict.with_remark(remark))
        if verdict.fault or must_stop():
            break
    else:
        chosen = min(reversed(attempts), key=lambda each: each.verdict.outcome == "skipped")
    warned = [*doubts, *(warning for each in attempts for warning in warnings_of(each.records))]
    return replace(chosen, more_warnings=warned) if warned else chosen


def _ran_freely(attempt: Attempt) -> bool:
    holds = attempt.holds
    return bool(holds and holds.schedule.kind == "together" and not holds.released)


def _not_counted(seed: int | None) -> Warned:
    text = (
        f"with --dist-seed={seed} a timeout ran out while a rank was held; the test passed with "
        "no schedule, so that order of its ranks is not checked"
    )
    return Warned("pytest", "PytestWarning", text, "distparallel", 0)


def _is_in_doubt(attempt: Attempt) -> bool:
    """Such a failure counts only if it comes again with no rank held."""
    if not (attempt.verdict.fault and attempt.holds):
        return False
    return may_have_caused_a_timeout(attempt.holds, attempt.records)
