"""Applies every rule.

Reading the journals takes about 0.7 kB of memory for each call of each rank.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from pytest_distparallel.verdict.findings import Breach
from pytest_distparallel.verdict.pairing import unpaired_lanes
from pytest_distparallel.verdict.records import RankRecord
from pytest_distparallel.verdict.rules import agreement, order, portability, streams
from pytest_distparallel.verdict.rules.evidence import Evidence
from pytest_distparallel.verdict.rules.races import races

# Causes come before what they can lead to. A rule of the level "all" finds nothing in calls that
# were recorded at a lower one.
CHECKS: Sequence[Callable[[Evidence], Iterator[Breach]]] = (
    races,
    streams.races,
    streams.other_devices,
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
    agreement.mismatches,
)


def breaches(evidence: Evidence) -> list[Breach]:
    """The first of each rule, since one mistake leads to many. Then those at other places."""
    found: dict[tuple[str, object], Breach] = {}
    for check in CHECKS:
        for breach in check(evidence):
            if breach.rule in evidence.allow:
                continue
            first = found.setdefault(key := (breach.rule, breach.places), breach)
            is_lone = len(breach.steps) == 1 and not breach.paired
            if is_lone and breach.title == first.title and breach.steps.keys() - first.steps.keys():
                # A mistake that each rank makes by itself is told once, with all who make it.
                found[key] = replace(first, steps={**first.steps, **breach.steps})
    firsts = {breach.rule: breach for breach in reversed(found.values())}
    return sorted(found.values(), key=lambda breach: breach is not firsts[breach.rule])


def breaches_in(records: Sequence[RankRecord], allow: Collection[str] = ()) -> list[Breach]:
    return [] if _tallies_say_all(records) else breaches(Evidence.of(records, allow))


def _tallies_say_all(records: Sequence[RankRecord]) -> bool:
    """Most tests make plain collectives that agree, and their journals need not be read."""
    tallies = {
        record.rank: done.tally
        for record in records
        if (done := record.finished) and done.tally.comparable
        if not (done.needs_journal or record.races)
    }
    return len(tallies) == len(records) and not unpaired_lanes(tallies)
