"""Samples the memory of every process of a run."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

# Every process of a run inherits this variable, which names its folder.
MARK = "BENCHMARK_RUN"


@dataclass(frozen=True)
class Peaks:
    """In MB."""

    total_pss: float = 0
    first_process_rss: float = 0


def family_of(folder: Path) -> list[psutil.Process]:
    """The processes of the run in a folder. A host and its ranks are not pytest's descendants."""
    marked = psutil.process_iter(["environ"])
    return [each for each in marked if (each.info["environ"] or {}).get(MARK) == str(folder)]


def watch(process: psutil.Popen, folder: Path) -> Peaks:
    """Returns when the process has ended."""
    pss = rss = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            rss = max(rss, process.memory_info().rss)
            family = family_of(folder)
            total = sum(member.memory_full_info().pss for member in family)
            # A fork or an exit moves shares of pages between processes, so a sum that spans one
            # counts some pages twice or not at all.
            if family_of(folder) == family:
                pss = max(pss, total)
        time.sleep(0.1)
    return Peaks(pss / 1e6, rss / 1e6)
