"""Runs a folder of tests under a harness, and measures it from outside."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
# Every process of a run inherits this variable, which names its folder.
MARK = "BENCHMARK_RUN"
_PATIENCE = 900


def ours(size: int = 4, *options: str) -> list[str]:
    return [
        *PYTEST,
        "-p",
        "distparallel",
        "--dist-device=cpu",
        f"--dist-world-size={size}",
        *options,
    ]


def torchrun(size: int = 4) -> list[str]:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, *launcher, *PYTEST[1:]]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    # Peaks, in MB; 0 unless memory was sampled, which slows the run.
    total_pss: float
    first_process_rss: float


@contextlib.contextmanager
def folder_with(files: Mapping[str, str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        for file, source in files.items():
            Path(name, file).write_text(textwrap.dedent(source))
        yield Path(name)


def family_of(folder: Path) -> list[psutil.Process]:
    """The processes of the run in a folder. A host and its ranks are not pytest's descendants."""
    marked = psutil.process_iter(["environ"])
    return [each for each in marked if (each.info["environ"] or {}).get(MARK) == str(folder)]


def measure(
    command: Sequence[str], folder: Path, *, memory: bool = False, status: int = 0
) -> Measurement:
    # No other plugin is loaded, for any harness.
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": ""}
    variables[MARK] = str(folder)
    pss = rss = 0.0
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen(
            command,
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        while memory and process.poll() is None and time.perf_counter() - started < _PATIENCE:
            with contextlib.suppress(psutil.Error):
                family = family_of(folder)
                rss = max(rss, process.memory_info().rss)
                pss = max(pss, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.2)
        # Popen's own wait, as psutil's polls at intervals that would blur short runs.
        found = process.communicate()[0] or process.returncode
        seconds = time.perf_counter() - started
        if found != status:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} ended with {found!r}:\n{log.read()[-4000:]}")
    return Measurement(seconds, pss / 1e6, rss / 1e6)
