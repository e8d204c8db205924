"""Random tests in which each rank ends in its own way, and what the rules say of them.

test_accounting.py runs these on simulated ranks, and test_generated_programs.py on real ones.
"""

import random
from dataclasses import dataclass

GROUPS = {"all": [0, 1, 2], "low": [0, 1], "high": [1, 2]}
RANKS = range(3)
# "named" raises the class that a marker's raises= names. "mimic" raises a lost connection's text.
EXCEPTIONS = ("fail", "named", "mimic")
DEATHS = ("crash", "exit")
BAD = (*EXCEPTIONS, "xfail", *DEATHS, "hang")
MARKERS = ("any", "any strict", "named", "named strict")


@dataclass
class Script:
    """What one rank does."""

    marker: str | None
    # The groups in whose barriers it takes part, in order.
    barriers: list[str]
    ending: str = "pass"
    phase: str = "call"
    # What the teardown of its class-scoped fixture does, if it has one.
    wider: str | None = None
    crashes_at_exit: bool = False


@dataclass
class Case:
    scripts: list[Script]
    # A marker that is added after the ranks have collected.
    late: str | None
    isolate: bool


def generate(seed):
    draw = random.Random(seed)
    shared = draw.choice([None, None, *MARKERS])
    by_rank = draw.random() < 0.3
    meetings = draw.choices(list(GROUPS), k=draw.randint(0, 3))
    wider = draw.choice([None, None, "passes", "barrier"])
    scripts = []
    for rank in RANKS:
        marker = draw.choice([None, *MARKERS]) if by_rank else shared
        script = Script(marker, [group for group in meetings if rank in GROUPS[group]], wider=wider)
        if draw.random() < 0.45:
            script.ending = draw.choice([*BAD, "named", "xfail", "skip", "pass"])
            script.phase = draw.choice(["setup", "call", "call", "call", "teardown"])
            if script.phase == "setup" and script.ending != "pass":
                script.barriers = []
            elif script.phase == "call":
                del script.barriers[draw.randint(0, len(script.barriers)) :]
        if wider == "passes" and draw.random() < 0.25:
            script.wider = draw.choice(["raises", "raises", "crashes"])
        script.crashes_at_exit = draw.random() < 0.03
        scripts.append(script)
    case = Case(scripts, draw.choice([*[None] * 12, *MARKERS]), draw.random() < 0.15)
    for rank in blocked(case):
        # Ranks that are interrupted get a few seconds, not the deadline.
        if scripts[rank].ending == "hang":
            scripts[rank].ending = "pass"
    return case


def blocked(case):
    """For each rank that never gets through its barriers, the group that it waits for."""
    left = [list(script.barriers) for script in case.scripts]
    while met := [g for g in GROUPS if all(left[rank][:1] == [g] for rank in GROUPS[g])]:
        for rank in GROUPS[met[0]]:
            del left[rank][0]
    return {rank: groups[0] for rank, groups in enumerate(left) if groups}


def covers(marker, ending):
    if ending == "xfail":
        return True
    return marker is not None and (marker.startswith("any") or ending == "named")


def is_excused(case, rank, ending):
    return covers(case.scripts[rank].marker, ending) or covers(case.late, ending)


def outcome_of(case):
    """The test's own result, or "red" if its error may come as the ranks are being retired."""
    scripts, waiting = case.scripts, blocked(case)
    reached = {rank: scripts[rank].ending for rank in RANKS if rank not in waiting}
    bad = {rank for rank, ending in reached.items() if ending in BAD}
    if not all(is_excused(case, rank, reached[rank]) for rank in bad):
        return "failed"
    # A rank may wait for one that has ended as expected, or that is itself held up as expected.
    explained = bad | {rank for rank in waiting if is_excused(case, rank, "hang")}
    for _ in RANKS:
        explained |= {rank for rank, group in waiting.items() if explained & {*GROUPS[group]}}
    if waiting.keys() - explained:
        return "failed"
    for rank in waiting:
        ending = scripts[rank].ending if scripts[rank].phase == "teardown" else "pass"
        if ending in BAD and not is_excused(case, rank, ending):
            return "red"
    called = [r for r, e in reached.items() if e == "pass" or scripts[r].phase == "teardown"]
    markers = [marker for rank in called for marker in (scripts[rank].marker, case.late) if marker]
    got_through = not waiting and all(
        scripts[rank].phase == "teardown" and reached[rank] not in (*DEATHS, "hang") for rank in bad
    )
    if got_through and any(marker.endswith("strict") for marker in markers):
        return "xpassed_strictly"
    if explained:
        return "xfailed"
    return "skipped" if "skip" in reached.values() else "xpassed" if markers else "passed"


def survivors(case):
    """The ranks that are sure to be alive when the test is over."""
    waiting = blocked(case)
    return [
        rank
        for rank, script in enumerate(case.scripts)
        if script.ending not in DEATHS or (rank in waiting and script.phase != "teardown")
    ]
