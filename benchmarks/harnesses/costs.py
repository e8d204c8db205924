"""What this harness's own parts cost: a test, a fault, new ranks, and being installed."""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harnesses import workloads
from benchmarks.harnesses.memory import family_of
from benchmarks.harnesses.running import (
    Run,
    WrongRun,
    check,
    environment,
    folder_with,
    launch,
    ours,
    pytest_with,
)
from benchmarks.harnesses.turns import Figures, Options, Rival, beside_torchrun, take_turns
from benchmarks.harnesses.workloads import Workload

TEST_COUNTS = (1000, 3000, 10000)
WORLD_SIZES = (2, 4, 8, 16, 32)
LEVELS = ("off", "default", "all")
_COLD_TURNS = 2


def _take_times(folder: Path, name: str = "times") -> list[float]:
    times = [float(line) for line in (folder / name).read_text().split()]
    (folder / name).unlink()
    return times


def _median_gap(times: list[float]) -> float:
    return median(later - earlier for earlier, later in itertools.pairwise(times))


def gpt_training(options: Options) -> Figures:
    """Milliseconds for a test of two tensor-parallel training steps, once caches are warm."""

    def per_test(run: Run) -> float:
        return 1000 * _median_gap(_take_times(run.folder)[2:])

    workload = workloads.gpt_training(max(4, options.scaled(20)))
    return take_turns(beside_torchrun(workload, per_test), options.rounds)


def cpu_time(options: Options) -> Figures:
    """Milliseconds of CPU for one of 2,000 all-reduce tests, by kind of process. Needs Linux."""
    tests = workloads.functions(10, options.scaled(200))
    figures: Figures = {}
    for name, rival in beside_torchrun(workloads.between_cpu_times(tests)).items():
        with folder_with(rival.workload.files) as folder:
            run = launch(rival.harness, folder)
            check(run, rival.harness, rival.workload)
            before, after = map(json.loads, (folder / "cpu_times").read_text().splitlines())
        earlier = {pid: (main, whole) for pid, _, main, whole in before}
        seconds: dict[str, float] = defaultdict(float)
        for pid, is_rank, main, whole in after:
            main_before, whole_before = earlier.get(pid, (0, 0))
            main, whole = main - main_before, whole - whole_before
            if is_rank:
                seconds["4 ranks' main threads"] += main
                seconds["4 ranks' other threads"] += whole - main
            elif name == "torchrun":
                seconds["launcher"] += whole
            else:
                seconds["pytest process" if pid == run.pid else "host and templates"] += whole
        seconds["in all"] = sum(seconds.values())
        figures |= {f"{name}, {kind}": 1000 * each / tests.tests for kind, each in seconds.items()}
    return figures


def checks(options: Options) -> Figures:
    """The same test's milliseconds at each level of checks, at two world sizes and traced."""
    # Levels alternate within one run: between runs a machine drifts by more than they differ.
    orders = itertools.cycle(itertools.permutations(LEVELS))
    turns = itertools.islice(orders, _COLD_TURNS + max(2, options.scaled(120)))
    workload = workloads.gpt_training_at([level for turn in turns for level in turn])
    runs = {"at 2": ours(size=2), "at 4": ours(), "at 2, traced": ours("--dist-trace=t", size=2)}
    figures = {}
    for name, harness in runs.items():
        with folder_with(workload.files) as folder:
            check(launch(harness, folder), harness, workload)
            gaps = [later - earlier for earlier, later in itertools.pairwise(_take_times(folder))]
            levels = (folder / "labels").read_text().split()
        warm = list(zip(levels, gaps, strict=False))[_COLD_TURNS * len(LEVELS) :]
        for level in LEVELS:
            figures[f"{level} {name}"] = 1000 * median(gap for at, gap in warm if at == level)
    return figures


def faults(_options: Options) -> Figures:
    """Seconds from a fault to its verdict, with the default timeout and stall."""
    workload = workloads.faults(list(workloads.FAULTS.values()))
    with folder_with(workload.files) as folder:
        check(launch(ours(), folder), ours(), workload)
        pairs = zip(_take_times(folder, "faults"), _take_times(folder, "verdicts"), strict=True)
    figures = dict(zip(workloads.FAULTS, (end - start for start, end in pairs), strict=True))
    return figures | {"pytest killed, until no process is left": _time_to_clear_up()}


def _time_to_clear_up() -> float:
    with folder_with(workloads.ENDLESS) as folder:
        process = psutil.Popen(
            ours().command, cwd=folder, env=environment(folder), stdout=subprocess.DEVNULL
        )
        while not (folder / "running").exists():
            if process.poll() is not None:
                raise WrongRun("the endless test did not start")
            time.sleep(0.05)
        family = family_of(folder)
        started = time.perf_counter()
        process.kill()
        process.wait()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                while member.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)
        return time.perf_counter() - started


def replacement(options: Options) -> Figures:
    """Seconds from one test's failure to the same point of the next, on new ranks."""
    preludes = {
        "plain": "pass",
        "optimizer": "torch.optim.SGD([torch.ones(1)])",
        "DTensor": "from torch.distributed.tensor import Shard, distribute_tensor; "
        "(distribute_tensor(torch.ones(4), world.mesh(tp=-1), [Shard(0)]) + 1).full_tensor()",
    }

    def gap(run: Run) -> float:
        return _median_gap(_take_times(run.folder, "faults"))

    bodies = [workloads.FAULTS["assert on one rank"]] * max(2, options.scaled(8))
    rivals = {
        name: Rival(ours(), workloads.faults(bodies, prelude), gap)
        for name, prelude in preludes.items()
    }
    return take_turns(rivals, options.rounds)


def test_count(options: Options) -> Figures:
    """Empty tests at world size 4: milliseconds for each, and the pytest process's RSS in MB."""

    def per_test(run: Run) -> float:
        first, last = _take_times(run.folder)
        return 1000 * (last - first) / (len(run.records[0].outcomes) - 1)

    def peak(run: Run) -> float:
        return run.peaks.first_process_rss

    counts = [max(2, options.scaled(count)) for count in TEST_COUNTS]
    timed = {
        f"{name} ms at {count}": rival
        for count in counts
        for name, rival in beside_torchrun(workloads.empty(count), per_test).items()
    }
    weighed = {}
    for count in (counts[0], counts[-1]):
        weighed[f"ours MB at {count}"] = Rival(ours(), workloads.empty(count), peak)
        ordinary = workloads.empty(count, "pytestconfig")
        weighed[f"plain MB at {count}"] = Rival(pytest_with(), ordinary, peak)
    return take_turns(timed, options.rounds) | take_turns(weighed, 1, memory=True)


def world_size(options: Options) -> Figures:
    """Seconds for a whole run of 20 all-reduce tests."""
    workload = workloads.functions(1, options.scaled(20))
    rivals = {str(size): Rival(ours(size=size), workload) for size in WORLD_SIZES}
    return take_turns(rivals, options.rounds)


def unused(options: Options) -> Figures:
    """Milliseconds for a run of one ordinary test."""
    # pytest normally searches every installed package for plugins. Naming one has it search too.
    workload = Workload({"test_it.py": "def test_it(): pass", "empty_plugin.py": ""}, 1)
    rivals = {
        name: Rival(pytest_with("-p", plugin), workload, lambda run: 1000 * run.seconds)
        for name, plugin in (("with", "distparallel"), ("without", "empty_plugin"))
    }
    return take_turns(rivals, options.rounds)
