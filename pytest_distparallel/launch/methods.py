"""Decides which templates a run's ranks come from. Pure."""

from __future__ import annotations

from dataclasses import dataclass

import pytest

from pytest_distparallel.protocol.specs import Hazards

NO_FORKS_HERE = "forking is unsafe on macOS"


@dataclass(frozen=True)
class StartMethod:
    """Under `fork` all places share two templates, under `forkserver` each has one, else none."""

    name: str
    # Why `auto` did not choose fork.
    reason: str | None = None
    warning: str | None = None

    @property
    def is_for_workers_too(self) -> bool:
        """They load none of the suite, so what its collection did is no matter."""
        return self.reason in (None, NO_FORKS_HERE)


def choose_start_method(wanted: str | None, hazards: Hazards) -> StartMethod:
    for_each_place = hazards.needs_new_process or hazards.by_rank
    if wanted is None:
        if obstacle := hazards.of_any_fork():
            return StartMethod("spawn", obstacle)
        return StartMethod("forkserver" if for_each_place else "fork", for_each_place)
    if wanted == "spawn":
        return StartMethod(wanted)
    is_plain = wanted == "fork"
    if not is_plain and hazards.owned == NO_FORKS_HERE:
        raise pytest.UsageError("--dist-start-method=forkserver needs Linux; use spawn or auto")
    if fatal := hazards.unworkable or (is_plain and hazards.needs_new_process):
        raise pytest.UsageError(f"--dist-start-method={wanted}: {fatal}; use spawn or auto")
    hazard = (is_plain and hazards.by_rank) or hazards.owned
    return StartMethod(wanted, warning=hazard and f"ranks are forked as asked, although {hazard}")


def hash_seed(method: str, rank: int, is_worker: bool) -> int | None:
    """None for the pytest process's own. By their bits, neighbours in any dimension differ."""
    if method != "fork":
        return 1 + rank
    return 2 if rank.bit_count() % 2 else 1 if is_worker else None
