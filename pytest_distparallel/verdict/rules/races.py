"""Puts into words what a rank did with a call's tensors before it waited."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_distparallel.verdict.activities import Activity
from pytest_distparallel.verdict.rules.evidence import Breach, Evidence, called

_CHANGED = "a buffer was changed while its call was in flight"
_WAIT_OR_COPY = "The backend may not have got to it yet: call wait() first, or pass a clone."
# For each kind: the title, the second step, and the advice.
_WORDS = {
    "read": (
        "a result was read before its wait()",
        "and read the result in {}",
        "It may not be there yet: call wait() on the work first.",
    ),
    "changed": (_CHANGED, "and changed its buffer in {}", _WAIT_OR_COPY),
    "changed unseen": (
        _CHANGED,
        "and had changed its input by the time of the wait",
        _WAIT_OR_COPY,
    ),
    "never waited": (
        "a call was never waited for",
        "and ended the test with no wait()",
        "Its result may be missing, and its error is lost: keep the work, and call wait().",
    ),
}


def races(evidence: Evidence) -> Iterator[Breach]:
    for rank, found in evidence.races.items():
        for race in found:
            title, step, advice = _WORDS[race.kind]
            steps = called(race.operation, "started"), Activity(step.format(race.action), race.site)
            yield Breach(title, {rank: steps}, advice)
