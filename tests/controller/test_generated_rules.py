"""Random programs that keep the rules pass at the level "all"; with one planted mistake, they fail.

For a long run: PROGRAMS=1000 pytest tests/controller/test_generated_rules.py
"""

import json
import os
import random
from collections import Counter

GROUPS = {"all": [0, 1, 2], "low": [0, 1], "high": [1, 2]}
BATCH = 100
# Each mistake, the call that it needs, and what the report must say.
MISTAKES = {
    "format": ("transfer", "the number format of a transfer"),
    "larger": ("transfer", "the size of a transfer"),
    "any_source": ("transfer", "from any source"),
    "tags": ("transfer", "rely on their tags"),
    "splits": ("all_to_all", "the splits of all_to_all"),
    "shape": ("all_reduce", "the shape in collective"),
    "strided": ("all_reduce", "not contiguous"),
    "touch": ("all_reduce", "changed while its call was in flight"),
    "forget": ("all_reduce", "never waited for"),
    "orders": ("all_reduce", "opposite orders"),
    "ungrouped": ("ring", "being buffered"),
    "thread": ("thread", "two threads use one group"),
}


def calls_of(kind, draw, mistake):
    """One piece of communication, as each rank's calls."""
    group = draw.choice(list(GROUPS))
    members = GROUPS[group]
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
    if kind == "all_reduce":
        changes = {"shape": {"shape": [3, 2]}, "strided": {"strided": True}}
        changed = base | changes.get(mistake, {"mistake": mistake})
        return {rank: [changed if rank == one else base] for rank in members}
    # A receive from any source has a tag of its own, lest it take another's message.
    tags = [99] if mistake == "any_source" else draw.sample(range(3), 1 + (mistake == "tags"))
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
    mistake = list(MISTAKES)[seed // 2 % len(MISTAKES)] if seed % 2 else None
    kinds = ["all_reduce", "transfer", "transfer", "all_to_all", "ring", "thread"]
    pieces = [(draw.choice(kinds), None) for _ in range(draw.randint(2, 8))]
    if mistake:
        pieces.insert(draw.randint(0, len(pieces)), (MISTAKES[mistake][0], mistake))
    program, pending = [[], [], []], [[], [], []]
    for kind, planted in pieces:
        for rank, calls in calls_of(kind, draw, planted).items():
            steps = program[rank]
            for call in calls:
                steps.append(call | {"name": (name := len(steps))})
                if call.get("mistake") in ("touch", "forget"):
                    steps.append({planted: name})
                if kind != "thread" and call.get("mistake") != "forget":
                    pending[rank].append(name)
            while pending[rank] and draw.random() < 0.4:
                steps += [{"wait": pending[rank].pop(draw.randrange(len(pending[rank])))}]
            steps += [{"touch": None}] * draw.randint(0, 1)
    for steps, names in zip(program, pending, strict=True):
        steps += [{"wait": name} for name in draw.sample(names, len(names))]
    return program, mistake


def test_only_planted_mistakes_fail(project):
    first = int(os.environ.get("FIRST_SEED", 0))
    seeds = range(first, first + int(os.environ.get("PROGRAMS", 4 * len(MISTAKES))))
    project.copy("generated_rules")
    seen = Counter()
    for start in range(0, len(seeds), BATCH):
        made = {seed: generate(seed) for seed in seeds[start : start + BATCH]}
        programs = {seed: program for seed, (program, _) in made.items()}
        (project.folder / "programs.json").write_text(json.dumps(programs))
        run = project.run("--dist-device=cpu", "--dist-checks=all", "--dist-stall=0.2")
        for seed, (program, mistake) in made.items():
            case = run.cases[f"test_program[{seed}]"]
            assert case.outcome == ("failed" if mistake else "passed"), (seed, program, case.text)
            assert not mistake or MISTAKES[mistake][1] in case.text, (seed, program, case.text)
            seen[mistake] += 1
    print(seen)
    assert len(seen) >= min(len(MISTAKES), len(seeds) // 2)
