"""Lays out the rules that a test has broken."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.verdict.explain import last_calls
from pytest_distparallel.verdict.explain.longrepr import LongRepr
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.findings import Breach
from pytest_distparallel.verdict.records import RankRecord

MOST_BREACHES = 3
_WIDTH = 100


def tell_breaches(
    longrepr: LongRepr,
    breaches: Sequence[Breach],
    records: Sequence[RankRecord],
    narrator: Narrator,
) -> None:
    for breach in breaches[: None if narrator.is_verbose else MOST_BREACHES]:
        steps = breach.steps[min(breach.steps)]
        sites = (*reversed(breach.places), steps[-1].site, steps[0].site)
        longrepr.headline(breach.headline, next(filter(None, sites), None))
        longrepr.tell(text_of(breach, narrator))
        if breach.rule == "call-mismatch" or any(call.module for call in breach.paired.values()):
            longrepr.tell(_last_calls(records, breach.paired, narrator))


def text_of(breach: Breach, narrator: Narrator) -> str:
    advice = textwrap.fill(f"{breach.advice} [{breach.rule}]", _WIDTH, break_on_hyphens=False)
    return f"{breach.title}\n{narrator.steps(breach.steps)}\n{advice}"


def _last_calls(
    records: Sequence[RankRecord], at: Mapping[int, Operation], narrator: Narrator
) -> str:
    recent = {record.rank: record.recent_calls for record in records}
    return last_calls.last_calls(recent, [at[min(at)]], narrator)
