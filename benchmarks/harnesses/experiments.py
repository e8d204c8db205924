"""Each experiment returns its figures by name. Rivals take turns, and medians are reported."""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harnesses import workloads
from benchmarks.harnesses.running import (
    MARK,
    PYTEST,
    family_of,
    folder_with,
    measure,
    ours,
    torchrun,
)

Figures = dict[str, float]
Entry = tuple[Sequence[str], Mapping[str, str]]

FILES, TESTS_PER_FILE = 10, 20
TESTS = FILES * TESTS_PER_FILE
PROCESS_PER_TEST_SAMPLE = 5
TEST_COUNTS = (1000, 3000, 10000)
WORLD_SIZES = (2, 4, 8, 16, 32)


def _take_times(folder: Path, name: str = "times") -> list[float]:
    times = [float(line) for line in (folder / name).read_text().split()]
    (folder / name).unlink()
    return times


def _wall_time(command: Sequence[str], folder: Path) -> float:
    return measure(command, folder).seconds


def _turn_about(
    entries: Mapping[str, Entry],
    rounds: int,
    figure: Callable[[Sequence[str], Path], float] = _wall_time,
) -> Figures:
    samples: dict[str, list[float]] = {name: [] for name in entries}
    with contextlib.ExitStack() as stack:
        folders = {name: stack.enter_context(folder_with(e[1])) for name, e in entries.items()}
        for _, name in itertools.product(range(rounds), entries):
            samples[name].append(figure(entries[name][0], folders[name]))
    return {name: median(values) for name, values in samples.items()}


def _both(files: Mapping[str, str]) -> dict[str, Entry]:
    with_conftest = {**files, "conftest.py": workloads.TORCHRUN_CONFTEST}
    return {"ours": (ours(), files), "torchrun": (torchrun(), with_conftest)}


def peers(rounds: int) -> Figures:
    """Seconds for 200 all-reduce tests in 10 files, at world size 4."""
    files = workloads.functions(FILES, TESTS_PER_FILE)
    others = {
        "ours, isolated": (ours(4, "--dist-isolate"), files),
        "MultiProcContinuousTest": (
            PYTEST,
            workloads.multi_proc_continuous_test(FILES, TESTS_PER_FILE),
        ),
        "MultiProcessTestCase": (
            PYTEST,
            workloads.multi_process_test_case(PROCESS_PER_TEST_SAMPLE),
        ),
    }
    figures = _turn_about(_both(files) | {"floor": (ours(), workloads.floor(TESTS))}, rounds)
    figures |= _turn_about(others, 1)
    figures["MultiProcessTestCase"] *= TESTS / PROCESS_PER_TEST_SAMPLE
    return figures


def memory(_rounds: int) -> Figures:
    """Peak PSS of all processes in MB, for the same 200 tests."""
    entries = _both(workloads.functions(FILES, TESTS_PER_FILE))
    return _turn_about(entries, 1, lambda *run: measure(*run, memory=True).total_pss)


def gpt_training(rounds: int) -> Figures:
    """Milliseconds for a test of two tensor-parallel training steps, once caches are warm."""

    def per_test(command: Sequence[str], folder: Path) -> float:
        measure(command, folder)
        starts = _take_times(folder)[2:]
        return 1000 * median(later - earlier for earlier, later in itertools.pairwise(starts))

    return _turn_about(_both(workloads.gpt_training(20)), rounds, per_test)


def faults(_rounds: int) -> Figures:
    """Seconds from a fault to its verdict, with the default timeout and stall."""
    with folder_with(workloads.faults(list(workloads.FAULTS.values()))) as folder:
        measure(ours(), folder, status=1)
        pairs = zip(_take_times(folder, "faults"), _take_times(folder, "verdicts"), strict=True)
    figures = dict(zip(workloads.FAULTS, (end - start for start, end in pairs), strict=True))
    return figures | {"pytest killed, until no process is left": _time_to_clear_up()}


def _time_to_clear_up() -> float:
    with folder_with(workloads.ENDLESS) as folder:
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", MARK: str(folder)}
        process = psutil.Popen(ours(), cwd=folder, env=variables, stdout=subprocess.DEVNULL)
        while not (folder / "running").exists():
            if process.poll() is not None:
                raise RuntimeError("the endless test did not start")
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


def replacement(_rounds: int) -> Figures:
    """Seconds from one test's failure to the same point of the next, on new ranks."""
    preludes = {
        "plain": "pass",
        "optimizer": "torch.optim.SGD([torch.ones(1)])",
        "DTensor": "from torch.distributed.tensor import Shard, distribute_tensor; "
        "(distribute_tensor(torch.ones(4), world.mesh(tp=-1), [Shard(0)]) + 1).full_tensor()",
    }
    figures = {}
    for name, prelude in preludes.items():
        bodies = [workloads.FAULTS["assert on one rank"]] * 8
        with folder_with(workloads.faults(bodies, prelude)) as folder:
            measure(ours(), folder, status=1)
            times = itertools.pairwise(_take_times(folder, "faults"))
            figures[name] = median(later - earlier for earlier, later in times)
    return figures


def test_count(_rounds: int) -> Figures:
    """Empty tests at world size 4: milliseconds for each, and the pytest process's RSS in MB."""
    figures = {}
    for count in TEST_COUNTS:
        spans = _turn_about(_both(workloads.empty(count)), 1, _first_to_last)
        for name, seconds in spans.items():
            figures[f"{name} ms at {count}"] = 1000 * seconds / (count - 1)
    for count in (TEST_COUNTS[0], TEST_COUNTS[-1]):
        for name, command, fixture in (
            ("ours", ours(), "world"),
            ("plain", PYTEST, "pytestconfig"),
        ):
            with folder_with(workloads.empty(count, fixture)) as folder:
                peak = measure(command, folder, memory=True).first_process_rss
            figures[f"{name} MB at {count}"] = peak
    return figures


def _first_to_last(command: Sequence[str], folder: Path) -> float:
    measure(command, folder)
    first, last = _take_times(folder)
    return last - first


def world_size(_rounds: int) -> Figures:
    """Seconds for a whole run of 20 all-reduce tests."""
    files = workloads.functions(1, TESTS_PER_FILE)
    return _turn_about({str(size): (ours(size), files) for size in WORLD_SIZES}, 1)


def unused(rounds: int) -> Figures:
    """Milliseconds for a run of one ordinary test."""
    files = {"test_it.py": "def test_it(): pass"}
    # pytest normally searches every installed package for plugins. Naming one has it search too.
    others = {"empty_plugin.py": ""}
    entries = {
        "with": ([*PYTEST, "-p", "distparallel"], files),
        "without": ([*PYTEST, "-p", "empty_plugin"], files | others),
    }
    return {name: 1000 * value for name, value in _turn_about(entries, 20 * rounds).items()}


EXPERIMENTS = {
    experiment.__name__: experiment
    for experiment in (
        peers,
        memory,
        gpt_training,
        faults,
        replacement,
        test_count,
        world_size,
        unused,
    )
}
