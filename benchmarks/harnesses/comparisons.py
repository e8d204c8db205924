"""This harness beside another, on the same tests at world size 4."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from statistics import mean

from benchmarks.harnesses import workloads
from benchmarks.harnesses.running import Run, ours, pytest_with, torchrun
from benchmarks.harnesses.turns import Figures, Options, Rival, beside_torchrun, take_turns
from benchmarks.harnesses.workloads import Workload

# How many tests a harness that starts interpreters for each test runs in one turn.
SAMPLE = 2
# The entry points of pytest-timeout and pytest-xdist.
USUAL_PLUGINS = ("timeout", "xdist", "xdist.looponfail")


def _all_reduces(options: Options, each: int = 20) -> Workload:
    return workloads.functions(10, options.scaled(each))


def _scaled_up_to(tests: int) -> Callable[[Run], float]:
    """Adds the tests that a sample left out. pytest's own start and end still count once."""

    def seconds(run: Run) -> float:
        durations = run.records[0].durations.values()
        return run.seconds + (tests - len(durations)) * mean(durations)

    return seconds


def few_tests(options: Options) -> Figures:
    """Seconds for 200 all-reduce tests in 10 files."""
    return take_turns(beside_torchrun(_all_reduces(options)), options.rounds)


def many_tests(options: Options) -> Figures:
    """Seconds for 2,000 all-reduce tests in 10 files."""
    return take_turns(beside_torchrun(_all_reduces(options, 200)), options.rounds)


def with_plugins(options: Options) -> Figures:
    """Seconds for 10,000 all-reduce tests, with pytest-timeout and xdist loaded but not in use."""
    workload = workloads.needing_plugins(_all_reduces(options, 1000), USUAL_PLUGINS)
    rivals = {
        name: replace(rival, harness=rival.harness.loading(*USUAL_PLUGINS))
        for name, rival in beside_torchrun(workload).items()
    }
    return take_turns(rivals, options.rounds)


def dist_all(options: Options) -> Figures:
    """Seconds for 20 tests of a file that reads RANK at import. 5 of them fail."""
    workload = workloads.written_for_torchrun(options.scaled(20))
    rivals = {
        "ours, --dist-all": Rival(ours("--dist-all"), workload),
        "torchrun": Rival(torchrun(), workload),
    }
    return take_turns(rivals, options.rounds)


def isolate(options: Options) -> Figures:
    """Seconds for 200 all-reduce tests, each on new ranks. The peer's are scaled from a sample."""
    workload = _all_reduces(options)
    sample = workloads.multi_process_test_case(options.scaled(SAMPLE))
    rivals = {
        "ours, isolated": Rival(ours("--dist-isolate"), workload),
        "MultiProcessTestCase": Rival(pytest_with(), sample, _scaled_up_to(workload.tests)),
    }
    return take_turns(rivals, options.rounds)


def spawn(options: Options) -> Figures:
    """Seconds for 20 tests that call mp.spawn. The peer's are scaled from a sample."""
    workload = workloads.mp_spawn(options.scaled(20))
    sample = workloads.mp_spawn(options.scaled(SAMPLE))
    rivals = {
        "ours, adopted": Rival(ours("--dist-adopt"), workload),
        "mp.spawn": Rival(pytest_with(), sample, _scaled_up_to(workload.tests)),
    }
    return take_turns(rivals, options.rounds)


def memory(options: Options) -> Figures:
    """Peak PSS of all processes in MB, for 200 all-reduce tests."""

    def peak(run: Run) -> float:
        return run.peaks.total_pss

    workload = workloads.with_a_pause(_all_reduces(options))
    rivals = {
        # Naming fork would leave out the second template.
        "ours, fork": Rival(ours(), workload, peak),
        "ours, forkserver": Rival(ours("--dist-start-method=forkserver"), workload, peak),
    }
    rivals["torchrun"] = Rival(torchrun(), workloads.for_torchrun(workload), peak)
    return take_turns(rivals, options.rounds, memory=True)


def continuous(options: Options) -> Figures:
    """Seconds for 200 all-reduce tests in 10 classes. The floor has them all in one test."""
    workload = _all_reduces(options)
    classes = workloads.multi_proc_continuous_test(10, workload.tests // 10)
    rivals = {
        "ours": Rival(ours(), workload),
        "MultiProcContinuousTest": Rival(pytest_with(), classes),
        "floor": Rival(ours(), workloads.floor(workload.tests)),
    }
    return take_turns(rivals, options.rounds)


def dtensor(options: Options) -> Figures:
    """Seconds for 20 DTensorTestBase tests, with a skip, an expected failure and a failure."""
    workload = workloads.dtensor_test_base(options.scaled(20))
    rivals = {
        "ours, adopted": Rival(ours("--dist-adopt"), workload),
        "DTensorTestBase": Rival(pytest_with(), workload),
    }
    return take_turns(rivals, options.rounds)
