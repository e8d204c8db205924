"""Measures this harness beside those that ship with torch: python -m benchmarks.harnesses"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from benchmarks.harnesses.experiments import EXPERIMENTS, Figures
from benchmarks.harnesses.plot import draw

# Experiment, numerator, denominator.
_RATIOS = (
    ("peers", "torchrun", "ours"),
    ("peers", "MultiProcContinuousTest", "ours"),
    ("peers", "MultiProcessTestCase", "ours, isolated"),
    ("memory", "ours", "torchrun"),
    ("gpt_training", "ours", "torchrun"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each of the fast rivals")
    parser.add_argument("--out", type=Path, default=Path("reports"), help="for the JSON and plot")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Figures] = {}
    for name in options.only:
        print(f"\n{name}: {EXPERIMENTS[name].__doc__}", flush=True)
        figures = results[name] = EXPERIMENTS[name](options.rounds)
        for label, value in figures.items():
            print(f"  {label:<44}{value:10.2f}")
        for _, over, under in (ratio for ratio in _RATIOS if ratio[0] == name):
            print(f"  {f'{over} / {under}':<44}{figures[over] / figures[under]:10.2f} x")
        (options.out / "harnesses.json").write_text(json.dumps(results, indent=1))
    if draw(results, options.out / "harnesses.png"):
        print(f"\nplot: {options.out / 'harnesses.png'}")


main()
