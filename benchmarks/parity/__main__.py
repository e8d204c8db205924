"""What a parity check costs, in forward and backward passes, beside an earlier revision."""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harnesses.revisions import is_revision, lay_out
from benchmarks.harnesses.running import folder_with

SCRIPT = Path(__file__).with_name("one_check.py")
BATCHES = ((2, 16), (2, 64))


def measure(folder: Path, model: str, ranks: int, batch: tuple[int, int]) -> dict[str, float]:
    """Beside the script, the package in `folder` wins over an installed one."""
    shutil.copy(SCRIPT, folder)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [*launcher, SCRIPT.name, model, *map(str, batch)]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    if run.returncode:
        sys.exit(run.stderr[-4000:])
    return json.loads(run.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parity", description=__doc__)
    parser.add_argument("--against", default="1a7c467", metavar="REVISION")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not is_revision(options.against):
        parser.error(f"{options.against} is not a revision of this repository")
    with folder_with({}) as now, folder_with({}) as earlier:
        lay_out(now, None)
        lay_out(earlier, options.against)
        sides = {"this checkout": now, options.against: earlier}
        for batch in BATCHES:
            runs: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
            for _ in range(options.rounds):
                for side, folder in sides.items():
                    runs[side].append(measure(folder, options.model, options.ranks, batch))
            one_pass = statistics.median(run["pass"] for side in runs.values() for run in side)
            print(f"{batch[0]} x {batch[1]} tokens: a forward and backward pass {one_pass:.2f} s")
            for side, figures in runs.items():
                made, check = (statistics.median(f[k] for f in figures) for k in ("made", "check"))
                passes = (made + check) / one_pass
                line = f"  {side}: Reference {made:.1f} s, check {check:.1f} s, {passes:.0f} passes"
                print(line + " (a false alarm)" * any(f["false alarm"] for f in figures))


if __name__ == "__main__":
    main()
