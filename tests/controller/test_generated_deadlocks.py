"""In a deadlock over a mesh, the report leads with the rank that has the planted fault.

For a long run: PROGRAMS=200 MOST_RANKS=16 pytest tests/controller/test_generated_deadlocks.py
"""

import itertools
import json
import math
import os
import random
import re

from inner_run import PATIENCE, ranks_in

FAULTS = ("stray", "barrier", "omit", "instead", "return")
# Of the eight steps of an iteration, those that are collectives, with their groups.
COLLECTIVES = {1: "tp", 4: "tp", 6: "dp", 7: "pp"}
FIRST_LINES = 3
BATCH = 20


def generate(seed, most_ranks):
    draw = random.Random(seed)
    shapes = itertools.product((1, 2, 3, 4), repeat=3)
    shape = draw.choice([s for s in shapes if most_ranks / 3 < math.prod(s) <= most_ranks])
    mesh = dict(zip(("dp", "tp", "pp"), shape, strict=True))
    fault, group = FAULTS[seed % len(FAULTS)], draw.choice([n for n in mesh if mesh[n] > 1])
    places = range(8)
    if fault in ("omit", "instead", "return"):
        places = [place for place, name in COLLECTIVES.items() if name == group]
    if fault == "instead":
        group = draw.choice([name for name in mesh if name != group])
    at = [draw.randrange(math.prod(shape)), 8 * draw.randrange(3) + draw.choice(places)]
    return {"mesh": mesh, "fault": fault, "group": group, "at": at}


def test_the_planted_rank_comes_first(project):
    first, most = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("MOST_RANKS", 8))
    seeds = range(first, first + int(os.environ.get("PROGRAMS", len(FAULTS))))
    project.copy("generated_deadlocks")
    lines, wrong = [], []
    for start in range(0, len(seeds), BATCH):
        programs = {seed: generate(seed, most) for seed in seeds[start : start + BATCH]}
        (project.folder / "programs.json").write_text(json.dumps(programs))
        run = project.start("--dist-device=cpu", "--dist-stall=0.05").finish(patience=2 * PATIENCE)
        for seed, program in programs.items():
            text, planted = run.cases[f"test_program[{seed}]"].text, program["at"][0]
            rows = re.findall(r"^  ranks? ([\d, -]+?)  (.*)", text.split("\n\n")[0], re.M)
            line = next((n for n, row in enumerate(rows) if planted in ranks_in(row[0])), math.inf)
            is_told = line < FIRST_LINES and "behind those" not in rows[line][1]
            if not (is_told and text.startswith("deadlock") and "In the mesh, rank" in text):
                wrong.append(f"seed {seed}: {program}\n{text}")
            lines.append(line + 1)
    print("the planted rank's line:", {line: lines.count(line) for line in set(lines)})
    assert not wrong, "\n\n".join(wrong)
