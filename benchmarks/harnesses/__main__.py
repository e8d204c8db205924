"""Measures this harness beside those that ship with torch: python -m benchmarks.harnesses"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harnesses import comparisons, costs, revisions
from benchmarks.harnesses.plot import draw
from benchmarks.harnesses.running import WrongRun
from benchmarks.harnesses.turns import Figures, Options


@dataclass(frozen=True)
class Experiment:
    measure: Callable[[Options], Figures]
    rounds: int = 1
    # Numerator and denominator.
    ratios: Sequence[tuple[str, str]] = ()


_USUAL = (
    Experiment(comparisons.few_tests, 5, [("torchrun", "ours")]),
    Experiment(comparisons.many_tests, 3, [("torchrun", "ours")]),
    Experiment(comparisons.with_plugins, 1, [("torchrun", "ours")]),
    Experiment(comparisons.dist_all, 3, [("torchrun", "ours, --dist-all")]),
    Experiment(comparisons.isolate, 2, [("MultiProcessTestCase", "ours, isolated")]),
    Experiment(comparisons.spawn, 2, [("mp.spawn", "ours, adopted")]),
    Experiment(
        comparisons.memory, 1, [("ours, fork", "torchrun"), ("ours, forkserver", "torchrun")]
    ),
)
_FURTHER = (
    Experiment(revisions.suites, 2, [("earlier revision", "ours")]),
    Experiment(comparisons.continuous, 1, [("MultiProcContinuousTest", "ours")]),
    Experiment(comparisons.dtensor, 1, [("DTensorTestBase", "ours, adopted")]),
    Experiment(costs.gpt_training, 3, [("ours", "torchrun")]),
    Experiment(costs.cpu_time, ratios=[("ours, in all", "torchrun, in all")]),
    Experiment(
        costs.checks,
        ratios=[
            (f"{level} {run}", f"off {run}")
            for run in ("at 2", "at 4", "at 2, traced")
            for level in ("default", "all")
        ],
    ),
    Experiment(costs.faults),
    Experiment(costs.replacement),
    Experiment(costs.test_count),
    Experiment(costs.world_size),
    Experiment(costs.unused, 60),
)
_EXPERIMENTS = {each.measure.__name__: each for each in (*_USUAL, *_FURTHER)}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [each.measure.__name__ for each in _USUAL]
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--only", nargs="+", choices=_EXPERIMENTS, help=f"default: {' '.join(usual)}"
    )
    which.add_argument("--all", action="store_true", help="run every experiment")
    parser.add_argument("--against", metavar="REV", help="adds `suites`, beside this git revision")
    parser.add_argument("--whole-suites", action="store_true", help="not a selection of the tests")
    parser.add_argument("--rounds", type=int, help="turns for each rival; default: by experiment")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of tests")
    parser.add_argument("--out", type=Path, default=Path("reports"), help="for the JSON and plot")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 0 < arguments.scale < float("inf"):
        parser.error("--scale must be a number above 0")
    if arguments.against is None:
        if "suites" in (arguments.only or ()):
            parser.error("`suites` needs --against")
    elif not revisions.is_revision(arguments.against):
        parser.error(f"--against: this repository has no revision {arguments.against}")
    else:
        usual.append("suites")
    arguments.only = arguments.only or (list(_EXPERIMENTS) if arguments.all else usual)
    return arguments


def _print_ratios(results: Mapping[str, Figures]) -> None:
    rows = [
        f"  {name:<14}{figures[over] / figures[under]:7.2f} x  ="
        f"{figures[over]:9.2f} /{figures[under]:9.2f}   {over} / {under}"
        for name, figures in results.items()
        for over, under in _EXPERIMENTS[name].ratios
    ]
    if rows:
        print("\nratios, with their figures in the units above:", *rows, sep="\n")


def main() -> int:
    arguments = _parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.scale != 1:
        print(f"the numbers of tests named below are multiplied by {arguments.scale}")
    results: dict[str, Figures] = {}
    wrong = []
    for name in arguments.only:
        experiment = _EXPERIMENTS[name]
        print(f"\n{name}: {experiment.measure.__doc__}", flush=True)
        if name == "suites" and arguments.against is None:
            print("  left out, as there is no --against")
            continue
        rounds = arguments.rounds or experiment.rounds
        options = Options(rounds, arguments.scale, arguments.against, arguments.whole_suites)
        try:
            figures = results[name] = experiment.measure(options)
        except WrongRun as error:
            print(f"  no figures, as a run went wrong:\n{error}")
            wrong.append(name)
            continue
        for label, value in figures.items():
            print(f"  {label:<44}{value:10.2f}")
        (arguments.out / "harnesses.json").write_text(json.dumps(results, indent=1))
    _print_ratios(results)
    if draw(results, arguments.out / "harnesses.png"):
        print(f"\nplot: {arguments.out / 'harnesses.png'}")
    if wrong:
        print(f"\nwent wrong: {', '.join(wrong)}")
    return 1 if wrong else 0


sys.exit(main())
