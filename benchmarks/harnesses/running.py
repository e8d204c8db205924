"""Runs a workload under a harness, measures it from outside, and checks what it reported."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.harnesses.memory import MARK, Peaks, watch
from benchmarks.harnesses.workloads import Workload


class WrongRun(Exception):
    """A run did not do what was expected of it, so its figure means nothing."""


@dataclass(frozen=True)
class Harness:
    command: Sequence[str]
    # How many of its processes report every test.
    reporters: int = 1
    # Other plugins that each of those must have loaded, by the names of their entry points.
    plugins: Sequence[str] = ()

    def loading(self, *plugins: str) -> Harness:
        options = [word for plugin in plugins for word in ("-p", plugin)]
        return replace(self, command=[*self.command, *options], plugins=[*self.plugins, *plugins])


def pytest_with(*options: str) -> Harness:
    quiet = ["-q", "-p", "no:cacheprovider", "-p", "recorder"]
    return Harness([sys.executable, "-m", "pytest", *quiet, *options])


def ours(*options: str, size: int = 4) -> Harness:
    world = ["--dist-device=cpu", f"--dist-world-size={size}"]
    return pytest_with("-p", "distparallel", *world, *options)


def torchrun(size: int = 4) -> Harness:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return Harness([sys.executable, *launcher, *pytest_with().command[1:]], size)


@dataclass(frozen=True)
class Record:
    """What recorder.py found in one process."""

    outcomes: Mapping[str, str]
    durations: Mapping[str, float]
    # The files of this plugin that it had imported.
    sources: Sequence[str]
    plugins: Sequence[str]


@dataclass(frozen=True)
class Run:
    folder: Path
    pid: int
    seconds: float
    status: int
    output: str
    records: Sequence[Record]
    # Zero unless memory was sampled, which slows the run.
    peaks: Peaks


@contextlib.contextmanager
def folder_with(files: Mapping[str, str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        shutil.copy(Path(__file__).with_name("recorder.py"), folder)
        # The empty ini file keeps out the settings and conftest.py of any folder above.
        for file, source in {"pytest.ini": "", **files}.items():
            (folder / file).write_text(source)
        yield folder


def environment(folder: Path) -> dict[str, str]:
    """For any harness: no other plugin, one thread for each rank, and cached bytecode."""
    return os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONDONTWRITEBYTECODE": "",
        MARK: str(folder),
    }


def launch(harness: Harness, folder: Path, *, memory: bool = False) -> Run:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.perf_counter()
        process = psutil.Popen(
            harness.command,
            cwd=folder,
            env=environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        peaks = watch(process, folder) if memory else Peaks()
        # Popen's own wait, as psutil's polls at intervals that would blur short runs.
        process.communicate()
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    records = []
    for path in folder.glob("record-*.json"):
        records.append(Record(**json.loads(path.read_text())))
        path.unlink()
    return Run(folder, process.pid, seconds, process.returncode, output, records, peaks)


def check(run: Run, harness: Harness, workload: Workload) -> None:
    problems = []
    if run.status != ("failed" in workload.unusual.values()):
        problems.append(f"it ended with status {run.status}")
    if len(run.records) != harness.reporters:
        problems.append(f"{len(run.records)} processes reported, not {harness.reporters}")
    for record in run.records:
        problems += [
            f"{name} was not loaded" for name in harness.plugins if name not in record.plugins
        ]
        if len(record.outcomes) != workload.tests:
            problems.append(f"{len(record.outcomes)} tests ran, not {workload.tests}")
        for test, found in record.outcomes.items():
            if found != (expected := workload.unusual.get(test, "passed")):
                problems.append(f"{test}: {found}, not {expected}")
    if problems:
        listed = "\n".join([*dict.fromkeys(problems)][:20])
        raise WrongRun(f"{' '.join(harness.command)}\n{run.output[-4000:]}\n{listed}")
