"""Random programs that keep the rules pass at the level "all"; with planted mistakes, they fail.

They do so however a rank ends, and for the rules that were broken alone.
For a long run: PROGRAMS=1000 pytest tests/controller/test_generated_rules.py
"""

import json
import os
import random
import re
from collections import Counter

GROUPS = {"all": [0, 1, 2], "low": [0, 1], "high": [1, 2]}
BATCH = 50
# Each mistake, the call that it needs, and the rule that it breaks.
MISTAKES = {
    "format": ("transfer", "number-format"),
    "larger": ("transfer", "receive-size"),
    "any_source": ("transfer", "any-source"),
    "tags": ("transfer", "tags"),
    "splits": ("all_to_all", "all-to-all-splits"),
    "reduction": ("all_reduce", "call-mismatch"),
    "root": ("broadcast", "call-mismatch"),
    "shape": ("all_reduce", "shapes"),
    "strided": ("all_reduce", "strides"),
    "read": ("all_reduce", "read-before-wait"),
    "touch": ("all_reduce", "changed-in-flight"),
    "forget": ("all_reduce", "never-waited"),
    "orders": ("all_reduce", "group-order"),
    "ungrouped": ("ring", "ungrouped-sends"),
    "thread": ("thread", "thread-order"),
}
# How one rank ends, and the outcome of a program with no mistake.
ENDINGS = {
    "return": "passed",
    "skip": "skipped",
    "xfail": "xfailed",
    "named_xfail": "xfailed",
    "exit": "passed",
    "kill": "passed",
    "raise": "failed",
    "hang": "failed",
}
# With the first two, NCCL would pair calls otherwise. Of two cycles, one is told.
CYCLES = {"orders", "ungrouped"}
HIDE_CYCLES = {"any_source", "tags", *CYCLES}


def calls_of(kind, draw, mistake):
    """One piece of communication, as each rank's calls."""
    # No barrier follows in the spare group, which would count as a wait.
    group = "spare" if mistake == "forget" else draw.choice(list(GROUPS))
    members = GROUPS.get(group, [0, 1, 2])
    base = {
        "call": kind,
        "group": group,
        "shape": [2, 3],
        "dtype": draw.choice(["int32", "float32"]),
    }
    if kind == "thread":
        return {rank: [{"thread": not mistake}] for rank in range(3)}
    if kind == "ring":
        return {rank: [base | {"group": "all", "ungrouped": bool(mistake)}] for rank in range(3)}
    one, other = draw.sample(members, 2)
    if kind == "all_to_all":
        counts = {(a, b): draw.randint(0, 3) for a in members for b in members}
        counts[one, other] += 1
        calls = {
            r: [
                base
                | {
                    "sends": [counts[r, p] for p in members],
                    "expects": [counts[p, r] for p in members],
                }
            ]
            for r in members
        }
        calls[other][0]["expects"][members.index(one)] += bool(mistake)
        return calls
    if mistake == "orders":
        both = [base | {"group": name} for name in ("all", "low")]
        return {0: both, 1: both[::-1], 2: both[:1]}
    if kind in ("all_reduce", "broadcast"):
        base |= {"op": draw.choice(["SUM", "MIN"]), "root": other}
        changes = {
            "shape": {"shape": [3, 2]},
            "strided": {"strided": True},
            "reduction": {"op": "MAX"},
            "root": {"root": one},
        }
        changed = base | changes.get(mistake, {"mistake": mistake})
        return {rank: [changed if rank == one else base] for rank in members}
    # A receive from any source has a tag of its own, lest it take another's message.
    tags = (
        [draw.randrange(99, 1 << 20)]
        if mistake == "any_source"
        else draw.sample(range(3), 1 + (mistake == "tags"))
    )
    changes = {
        "format": {"dtype": "float16", "shape": [2, 6]},
        "larger": {"shape": [3, 3]},
        "any_source": {"peer": None},
        None: draw.choice([{}, {"dtype": "uint8", "shape": [24]}]),
    }
    receive = base | {"call": "irecv", "peer": one} | changes.get(mistake, {})
    return {
        one: [base | {"call": "isend", "peer": other, "tag": tag} for tag in tags],
        other: [receive | {"tag": tag} for tag in reversed(tags)],
    }


def generate(seed):
    """All ranks follow one order of calls, and each waits whenever it likes."""
    draw = random.Random(seed)
    # Every mistake with every ending. A second is often the same again, which might cancel.
    count, first = seed % 3, list(MISTAKES)[seed // 3 % len(MISTAKES)]
    mistakes = [first, draw.choice([first, *draw.sample(list(MISTAKES), 2)])][:count]
    ending = list(ENDINGS)[seed % len(ENDINGS)]
    kinds = ["all_reduce", "broadcast", "transfer", "transfer", "all_to_all", "ring", "thread"]
    pieces = [(draw.choice(kinds), None) for _ in range(draw.randint(2, 8))]
    for mistake in mistakes:
        pieces.insert(draw.randint(0, len(pieces)), (MISTAKES[mistake][0], mistake))
    program, pending = [[], [], []], [[], [], []]
    for kind, planted in pieces:
        for rank, calls in calls_of(kind, draw, planted).items():
            steps = program[rank]
            for call in calls:
                steps.append(call | {"name": (name := len(steps))})
                if call.get("mistake") in ("read", "touch", "forget"):
                    steps.append({planted: name})
                if kind != "thread" and call.get("mistake") != "forget":
                    pending[rank].append(name)
            while pending[rank] and draw.random() < 0.4:
                steps += [{"wait": pending[rank].pop(draw.randrange(len(pending[rank])))}]
            steps += [{"touch": None}] * draw.randint(0, 1)
    for steps, names in zip(program, pending, strict=True):
        steps += [{"wait": name} for name in draw.sample(names, len(names))]
    # A rank that breaks off need not have waited, and pytest.xfail() excuses the one that calls it.
    lone = {"read", "touch", "forget"}
    is_in_none = [
        not any(
            step.get("mistake") in lone or "strided" in step or step.get("peer", 0) is None
            for step in steps
        )
        for steps in program
    ]
    last = draw.choice([rank for rank in range(3) if is_in_none[rank]])
    return {"steps": program, "ending": ending, "last": last}, mistakes


def check(program, mistakes, case):
    found = set(re.findall(r"\[([a-z-]+)\]$", case.text, re.M))
    planted = {MISTAKES[mistake][1] for mistake in mistakes}
    assert case.outcome == ("failed" if mistakes else ENDINGS[program["ending"]])
    assert "timeout" not in case.text
    assert found <= planted and bool(found) == bool(planted)
    # gloo hangs at a wrong root, and so may not get to another mistake.
    is_hidden = "root" in mistakes or (CYCLES & {*mistakes} and {*mistakes} <= HIDE_CYCLES)
    # Beside a receive from any source, nothing says which transfers NCCL would pair.
    is_hidden = is_hidden or {*mistakes} == {"tags", "any_source"}
    assert is_hidden or found == planted


def test_only_planted_mistakes_fail(project):
    first = int(os.environ.get("FIRST_SEED", 0))
    seeds = range(first, first + int(os.environ.get("PROGRAMS", 3 * len(MISTAKES))))
    project.copy("generated_rules")
    seen, wrong = Counter(), []
    for start in range(0, len(seeds), BATCH):
        made = {seed: generate(seed) for seed in seeds[start : start + BATCH]}
        programs = {seed: program for seed, (program, _) in made.items()}
        (project.folder / "programs.json").write_text(json.dumps(programs))
        run = project.run("--dist-device=cpu", "--dist-checks=all", "--dist-stall=0.05")
        for seed, (program, mistakes) in made.items():
            case = run.cases[f"test_program[{seed}]"]
            try:
                check(program, mistakes, case)
            except AssertionError:
                wrong.append(f"seed {seed}: {mistakes}, {program['ending']}\n{case.text}")
            seen.update(mistakes)
    assert not wrong, "\n\n".join(wrong)
    assert len(seen) >= min(len(MISTAKES), len(seeds) // 3)
