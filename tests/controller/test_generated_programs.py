"""Small random programs on real ranks get the verdicts that two models predict.

One model is of blocking communication, and the other of endings and xfail markers. For a long run:
PROGRAMS=1000 FIRST_SEED=0 pytest tests/controller/test_generated_programs.py -k fork
"""

import json
import os
import random
import re
from collections import Counter, defaultdict
from dataclasses import asdict

import endings
import pytest
from inner_run import EXHAUSTIVE, PATIENCE, ranks_in

GROUPS = {"all": [0, 1, 2], "low": [0, 1], "high": [1, 2]}
FAULTS = ("raise", "exit", "segfault")
BATCH = 100


def generate(seed):
    """A correct program for three ranks, then up to two changes that may break it."""
    draw = random.Random(seed)
    program = [[], [], []]
    for _ in range(draw.randint(1, 6)):
        if draw.random() < 0.5:
            group = draw.choice(list(GROUPS))
            step = draw.choice([("all_reduce", group, draw.choice([6, 60])), ("barrier", group)])
            for rank in GROUPS[group]:
                program[rank].append(step)
        else:
            source, destination = draw.sample(range(3), 2)
            program[source].append((draw.choice(["send", "isend"]), destination))
            program[destination].append((draw.choice(["recv", "irecv"]), source))
    for _ in range(draw.choice([0, 1, 1, 2])):
        steps = draw.choice(program)
        change = draw.choice(["omit", "omit", "swap", "other", "skip", *FAULTS])
        if change == "omit" and steps:
            del steps[draw.randrange(len(steps))]
        elif change == "swap":
            draw.shuffle(steps)
        elif change == "other":
            steps.insert(draw.randint(0, len(steps)), ("all_reduce", "all", 600))
        elif change != "omit":
            # A skip first waits for what its rank has posted, as leaving that is another fault.
            at = draw.randint(0, len(steps))
            steps[at:at] = [("wait",)] * (change == "skip") + [(change,)]
    return [[*steps, ("wait",)] for steps in program]


def play(program):
    """The step at which each rank stops (None at its end), and whether calls were mismatched."""
    calls = defaultdict(list)

    def run(rank):
        posted = []
        for step in program[rank]:
            name = step[0]
            if name in ("all_reduce", "barrier"):
                lane, members = step[1], GROUPS[step[1]]
            elif name.endswith(("send", "recv")):
                members = lane = (rank, step[1]) if name.endswith("send") else (step[1], rank)
            elif name != "wait":
                while True:
                    yield name
            needed, posted = (posted, []) if name == "wait" else ([], posted)
            if name != "wait":
                calls[rank, lane].append(step if lane in GROUPS else None)
                call = lane, members, len(calls[rank, lane]) - 1
                (posted if name in ("isend", "irecv") else needed).append(call)
            while not all(is_paired(*call) for call in needed):
                yield "blocked"
        while True:
            yield None

    def is_paired(lane, members, index):
        theirs = [calls[member, lane][index : index + 1] for member in members]
        return all(each and each == theirs[0] for each in theirs)

    ranks = [run(rank) for rank in range(3)]
    for _ in range(sum(map(len, program))):
        stops = [next(rank) for rank in ranks]
    mismatched = any(
        one != other
        for group, members in GROUPS.items()
        for first in members
        for second in members
        for one, other in zip(calls[first, group], calls[second, group], strict=False)
    )
    return stops, mismatched


def check(program, case):
    """Returns the kind of verdict that was right."""
    stops, mismatched = play(program)
    culprits = {rank for rank, stop in enumerate(stops) if stop in FAULTS}
    blocked = {rank for rank, stop in enumerate(stops) if stop == "blocked"}
    if not culprits and not blocked:
        assert case.outcome == ("skipped" if "skip" in stops else "passed")
        return case.outcome
    assert case.outcome == "failed"
    assert "timeout" not in case.text
    if mismatched:
        # gloo may hang, abort or carry on, and so may reach a fault that the model does not.
        has_fault = any(step[0] in FAULTS for steps in program for step in steps)
        assert has_fault or "disagree" in case.text
        return "mismatch"
    if culprits:
        blamed = re.findall(r"^ranks? ([\d, -]+) (?:failed|died)", case.text, re.MULTILINE)
        assert blamed and ranks_in(" ".join(blamed)) <= culprits
        return "fault"
    assert case.text.startswith("deadlock")
    assert ranks_in(" ".join(re.findall(r"ranks? ([\d, -]+?)  +waits? in", case.text))) == blocked
    return "deadlock"


@pytest.mark.parametrize(
    ("method", "count"), [("fork", 40), pytest.param("spawn", 5, marks=EXHAUSTIVE)]
)
def test_verdicts_match_the_model(project, method, count):
    # The seeds from here on give every kind of verdict.
    first = int(os.environ.get("FIRST_SEED", 55))
    seeds = range(first, first + int(os.environ.get("PROGRAMS", count)))
    project.copy("generated")
    kinds = Counter()
    for start in range(0, len(seeds), BATCH):
        programs = {seed: generate(seed) for seed in seeds[start : start + BATCH]}
        (project.folder / "programs.json").write_text(json.dumps(programs))
        run = project.run("--dist-device=cpu", "--dist-stall=0.05", f"--dist-start-method={method}")
        for seed, program in programs.items():
            case = run.cases[f"test_program[{seed}]"]
            try:
                kinds[check(program, case)] += 1
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {program}\n{case.text}") from error
    print(kinds)
    assert len(kinds) >= min(5, len(seeds) // 2)


REPORTS_AND_LATE_MARKERS = """
    import json

    def pytest_distparallel_planned(world_sizes):
        for item in world_sizes:
            if item.name == "test_case" and item.cls.late:
                item.add_marker(item.cls.late[0])

    def pytest_runtest_logreport(report):
        facts = [report.nodeid, report.when, report.outcome, hasattr(report, "wasxfail")]
        with open("reports", "a") as file:
            print(json.dumps([*facts, report.longreprtext]), file=file)
"""


def check_endings(case, reports):
    """`reports` are those of the case, and of a test after it in the same class."""
    outcome, errors = "passed", ""
    for test, when, result, is_marked, text in reports:
        if when == "teardown" and result == "failed":
            errors += text
        elif test == "test_next":
            assert result == "passed"
        elif outcome == "passed":
            marked = {"passed": "xpassed", "skipped": "xfailed"}
            outcome = marked[result] if is_marked else result
            outcome = "xpassed_strictly" if text.startswith("[XPASS") else outcome
    expected = endings.outcome_of(case)
    if expected in ("failed", "red"):
        assert outcome == "failed" or "planted" in errors or (expected == "red" and errors)
        return expected
    # An error takes the report that would have told of an expected failure in the teardown.
    assert outcome == expected or (errors and (outcome, expected) == ("passed", "xfailed"))
    for rank in endings.survivors(case):
        script = case.scripts[rank]
        if script.wider in ("raises", "crashes"):
            assert f"leak on {rank}" in errors or (script.wider == "crashes" and "ABRT" in errors)
        elif script.crashes_at_exit:
            assert "died while shutting down" in errors
    if not any(s.wider in ("raises", "crashes") or s.crashes_at_exit for s in case.scripts):
        assert not errors
    return expected


@pytest.mark.parametrize(
    ("method", "count"), [("fork", 40), pytest.param("spawn", 4, marks=EXHAUSTIVE)]
)
def test_endings_and_markers_match_the_model(project, method, count):
    first = int(os.environ.get("FIRST_SEED", 0))
    seeds = range(first, first + int(os.environ.get("PROGRAMS", count)))
    project.copy("generated_endings")
    project.write(conftest=REPORTS_AND_LATE_MARKERS)
    outcomes, log = Counter(), project.folder / "reports"
    for start in range(0, len(seeds), BATCH):
        cases = {seed: endings.generate(seed) for seed in seeds[start : start + BATCH]}
        written = {seed: asdict(case) for seed, case in cases.items()}
        (project.folder / "cases.json").write_text(json.dumps(written))
        log.unlink(missing_ok=True)
        options = ["--dist-device=cpu", "--dist-stall=0.05", "--dist-strict"]
        project.start(*options, f"--dist-start-method={method}").finish(patience=2 * PATIENCE)
        reports = defaultdict(list)
        for nodeid, *facts in map(json.loads, log.read_text().splitlines()):
            _, group, test = nodeid.split("::")
            reports[int(group.removeprefix("Test"))].append([test, *facts])
        assert reports.keys() == cases.keys()
        for seed, case in cases.items():
            try:
                outcomes[check_endings(case, reports[seed])] += 1
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {case}\n{reports[seed]}") from error
    print(outcomes)
    assert len(outcomes) >= min(4, len(seeds) // 2)
