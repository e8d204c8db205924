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
NEWEST_TORCH = (CI.parent / "requirements-newest.txt").read_text().split("torch==")[1].strip()


@dataclass(frozen=True)
class Job:
    name: str
    device: str
    # A release, "newest" or "nightly".
    torch: str
    # The workflow installs this Python. A local run uses the one at hand, unless `needs_python`.
    python: str
    extras: str
    arguments: list[str]
    runner: list[str]
    # The repository variable that must be "true" for the workflow to run this job.
    enabled_by: str | None = None
    # A job that vouches for these versions must run on them.
    pytest: str | None = None
    needs_python: bool = False

    @property
    def enabled(self) -> bool:
        return self.enabled_by is None or os.environ.get(self.enabled_by, "").lower() == "true"

    @property
    def variables(self) -> dict[str, str]:
        """What ci/environment.sh is to install."""
        chosen = {"TORCH_VERSION": self.torch, "EXTRAS": self.extras}
        chosen["WITH_PYTEST"] = self.pytest or ""
        if self.needs_python:
            chosen["PYTHON"] = os.environ.get("PYTHON") or f"python{self.python}"
        return chosen

    @property
    def hosting(self) -> str:
        if self.torch == "nightly":
            return "scheduled"
        return "self-hosted" if "self-hosted" in self.runner else "hosted"


def run(job: Job, reports: Path, pytest_arguments: Sequence[str]) -> int:
    report = reports.resolve() / f"{job.name}.json"
    report.unlink(missing_ok=True)  # A job that fails early must not leave an old result.
    options = ["--dist-strict", f"--dist-device={job.device}", f"--dist-report={report}"]
    status = subprocess.call(
        [str(CI / "suites"), *options, *job.arguments, *pytest_arguments],
        env={**os.environ, **job.variables},
    )
    document = json.loads(report.read_text()) if report.exists() else {}
    environment = document.get("environment")
    if status and environment is None:
        return status  # pytest or pip has said why.
    problems = list(shortfalls(job, environment, document.get("software", {})))
    for problem in problems:
        print(f"{job.name} {problem}", file=sys.stderr)
    return status or int(bool(problems))


def shortfalls(
    job: Job, environment: dict[str, Any] | None, software: dict[str, str]
) -> Iterator[str]:
    """Why a run does not show what the job's name promises, even if every test passed."""
    if environment is None:
        yield "reported no distributed test"
        return
    torch, versions = environment["torch_version"], []
    if job.torch != "nightly":
        versions.append(("torch", NEWEST_TORCH if job.torch == "newest" else job.torch, torch))
    elif ".dev" not in torch:
        yield f"is for a nightly torch but ran on {torch}: set PIP_EXTRA_INDEX_URL to their index"
    if job.needs_python:
        versions.append(("Python", job.python, software["python"]))
    if job.pytest:
        versions.append(("pytest", job.pytest, software["pytest"]))
    for name, wanted, found in versions:
        if not f"{found.partition('+')[0]}.".startswith(f"{wanted}."):
            yield (
                f"is for {name} {wanted} but ran on {found}: "
                "set VENV to an environment with that release, or to a new folder"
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
    github.add_argument("hosting", choices=["hosted", "self-hosted", "scheduled"])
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
        pins = f", Python {job.python}" * job.needs_python
        pins += f", pytest {job.pytest}" if job.pytest else ""
        print(f"{job.name:16}{job.device}, torch {job.torch}{pins}{condition}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
