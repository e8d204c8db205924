"""Applies every rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.rules import agreement, order, portability, races
from pytest_distparallel.verdict.rules.evidence import Breach, Evidence

# Causes come before what they can lead to. A rule of the level "all" finds nothing in calls that
# were recorded at a lower one.
RULES: Sequence[Callable[[Evidence], Iterator[Breach]]] = (
    order.threads,
    races.races,
    agreement.group_members,
    agreement.fsdp_modules,
    portability.tags,
    agreement.transfer_formats,
    agreement.all_to_all_parts,
    portability.any_source,
    portability.larger_receives,
    portability.shapes,
    portability.flaws,
    order.cycles,
)


def breaches(evidence: Evidence) -> list[Breach]:
    """The first that each rule finds, since one mistake leads to many."""
    found = []
    for rule in RULES:
        findings = rule(evidence)
        if (first := next(findings, None)) is None:
            continue
        steps = dict(first.steps)
        if len(steps) == 1 and not first.paired:
            # A mistake that each rank makes by itself is told once, with all who make it.
            for other in findings:
                if other.title == first.title:
                    steps = {**other.steps, **steps}
        found.append(replace(first, steps=steps))
    return found


def breaches_in(records: Sequence[RankRecord]) -> list[Breach]:
    if not any(record.history or record.races or record.exited for record in records):
        return []
    return breaches(Evidence.of(records))


def ranks_in_breach(records: Sequence[RankRecord]) -> frozenset[int]:
    """Among those with no failure. As with unmatched calls, the others have their own verdict."""
    found = breaches_in([record for record in records if not record.ended_badly])
    return frozenset(rank for breach in found for rank in breach.steps)
