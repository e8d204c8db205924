#!/usr/bin/env python3
"""List or run the jobs of ci/matrix.json. Needs nothing but the standard library."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

CI = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Job:
    name: str
    device: str
    torch: str
    # The workflow installs this Python. A local run uses the one at hand.
    python: str
    extras: str
    arguments: list[str]
    runner: list[str]
    # The repository variable that must be "true" for the workflow to run this job.
    enabled_by: str | None = None

    @property
    def enabled(self) -> bool:
        return self.enabled_by is None or os.environ.get(self.enabled_by, "").lower() == "true"

    @property
    def hosting(self) -> str:
        return "self-hosted" if "self-hosted" in self.runner else "hosted"


def run(job: Job, reports: Path, pytest_arguments: Sequence[str]) -> int:
    report = reports.resolve() / f"{job.name}.json"
    report.unlink(missing_ok=True)  # A job that fails early must not leave an old result.
    options = ["--dist-strict", f"--dist-device={job.device}", f"--dist-report={report}"]
    status = subprocess.call(
        [str(CI / "suites"), *options, *job.arguments, *pytest_arguments],
        env={**os.environ, "TORCH_VERSION": job.torch, "EXTRAS": job.extras},
    )
    environment = json.loads(report.read_text())["environment"] if report.exists() else None
    if status and environment is None:
        return status  # pytest or pip has said why.
    problems = list(shortfalls(job, environment))
    for problem in problems:
        print(f"{job.name} {problem}", file=sys.stderr)
    return status or int(bool(problems))


def shortfalls(job: Job, environment: dict[str, Any] | None) -> Iterator[str]:
    """Why a run does not show what the job's name promises, even if every test passed."""
    if environment is None:
        yield "reported no distributed test"
        return
    if environment["torch_version"].partition("+")[0] != job.torch:
        yield (
            f"is for torch {job.torch} but ran on {environment['torch_version']}: "
            "unset VENV, or name an environment with that release"
        )
    if environment["world_size"] < 2:
        yield (
            "ran at world size 1, which tests no communication: "
            "run it on two or more devices, or run cuda-shared on one NVIDIA GPU"
        )


def main() -> int:
    jobs = {entry["name"]: Job(**entry) for entry in json.loads((CI / "matrix.json").read_text())}
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="show every job")
    github = commands.add_parser("github", help="print the enabled jobs for a workflow's matrix")
    github.add_argument("hosting", choices=["hosted", "self-hosted"])
    runner = commands.add_parser("run", help="run one job and write REPORTS/JOB.json")
    runner.add_argument("--reports", type=Path, default=CI.parent / "reports")
    runner.add_argument("job", choices=jobs)
    runner.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    if options.command == "run":
        return run(jobs[options.job], options.reports, options.pytest_arguments)
    if options.command == "github":
        chosen = [job for job in jobs.values() if job.hosting == options.hosting and job.enabled]
        print(json.dumps([asdict(job) for job in chosen]))
        return 0
    for job in jobs.values():
        condition = f", in the workflow if {job.enabled_by} is true" if job.enabled_by else ""
        print(f"{job.name:16}{job.device}, torch {job.torch}{condition}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
