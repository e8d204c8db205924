"""The rules on races. Ranks find these for themselves, in comms/races.py and thread_order.py."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from pytest_distparallel.protocol.calls import Operation, Race
from pytest_distparallel.protocol.stacks import Frame
from pytest_distparallel.verdict.findings import Activity, Breach, called_from
from pytest_distparallel.verdict.rules.evidence import Evidence, called

_MOST_FRAMES = 4

# For each rule: the title, the second step, and the advice.
_WORDS = {
    "read-before-wait": (
        "a result was read before its wait()",
        "and read the result in {}",
        "It may not be there yet: call wait() on the work first.",
    ),
    "changed-in-flight": (
        "a buffer was changed while its call was in flight",
        "and changed its buffer in {}",
        "The backend may not have got to it yet: call wait() first, or pass a clone.",
    ),
    "never-waited": (
        "a call was never waited for",
        "and finished with no wait()",
        "Its result may be missing, and its error is lost: keep the work, and call wait().",
    ),
    "thread-order": (
        "two threads use one group, and nothing orders their calls",
        "",
        "Ranks may issue them in different orders, and pair the wrong ones: "
        "give the thread a group of its own, or wait for it first.",
    ),
}


def races(evidence: Evidence) -> Iterator[Breach]:
    for rank, found in evidence.races.items():
        for race in (each for each in found if isinstance(each, Race)):
            title, step, advice = _WORDS[race.rule]
            if race.is_overtaken:
                advice += " A later call was waited for, but this backend may end that one first."
            yield Breach(race.rule, title, {rank: _steps(race, step)}, advice)


def _steps(race: Race, step: str) -> tuple[Activity, ...]:
    if race.rival:
        # Which came first is chance, so the report does not say.
        pair = sorted((race.operation, race.rival), key=lambda call: call.thread)
        return tuple(map(_on_its_thread, pair))
    if race.rule == "changed-in-flight" and not race.action:
        step = "and had changed its input by the time of the wait"
    started = called(race.operation, "started")
    return (
        started,
        *_through_a_library(race.operation),
        Activity(step.format(race.action), race.site),
    )


def _through_a_library(call: Operation) -> list[Activity]:
    """The wait that is missing would then be the library's."""
    frames = itertools.starmap(Frame, call.callers)
    inner = itertools.takewhile(lambda frame: frame != call.site, frames)
    return called_from(inner)[:_MOST_FRAMES]


def _on_its_thread(call: Operation) -> Activity:
    thread = f'thread "{call.thread}"' if call.thread else "the main thread"
    return Activity(f"called {call.name} in {call.group} on {thread}", call.site)
