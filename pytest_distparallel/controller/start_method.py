"""Chooses between fork, forkserver and spawn, and gives each rank its template and hash seed.

A fork cannot change its hash seed, so half of the ranks come from a second interpreter. That
collects before the first test, and its tests are compared with ours. We cannot see what a plugin
read if it loaded before us, but that interpreter can, so it is also started if such a plugin's
source names `RANK`. A worker here is a rank that stands in for a process of an adopted test.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import pytest

from pytest_distparallel.controller.plan import Kind
from pytest_distparallel.launch.fork_safety import NO_FORKS_HERE
from pytest_distparallel.launch.parameter_order import checksums
from pytest_distparallel.protocol.keys import key_of
from pytest_distparallel.protocol.messages import Loaded
from pytest_distparallel.protocol.specs import Hazards
from pytest_distparallel.rank import variation
from pytest_distparallel.wording import count


@dataclass(frozen=True)
class Templates:
    method: StartMethod
    # From PYTHONHASHSEED.
    users_hash_seed: int | None = None
    # False with that, under plain `fork`, and under torchrun, whose processes differ already.
    sets_hash_seeds: bool = True
    # Whether there is a second template even so, as the suite's modules draw random numbers.
    keeps_second: bool = False
    # The tests that only the pytest process could collect, and what the header says of them.
    one_template_tests: frozenset[pytest.Item] = field(default_factory=frozenset)
    remark: str | None = None
    # Whether collection counted the devices, of which a node has fewer than the pytest process.
    collects_on_each_node: bool = False

    def source(self, kind: Kind, rank: int) -> tuple[str, int | None]:
        """A rank's start method and hash seed."""
        method = self.method.name
        if kind.is_worker and not self.method.is_for_workers_too:
            method = "fork"
        if kind.needs_one_template:
            return method, None
        if method == "fork" and kind.nodes > 1 and self.collects_on_each_node:
            method = "forkserver"
        if kind.variation is not None:
            return method, variation.hash_seed(kind.variation, rank)
        seed = hash_seed(method, rank, kind.is_worker)
        if self.sets_hash_seeds:
            return method, seed
        return method, self.users_hash_seed if seed and self.keeps_second else None


def users_hash_seed() -> int | None:
    text = os.environ.get("PYTHONHASHSEED", "")
    return int(text) if text.isdecimal() else None


def settle(
    planned: Templates,
    items: Sequence[pytest.Item],
    drawn: Sequence[str],
    collect_again: Callable[[int | None], Loaded | str],
) -> Templates:
    """For a run whose own collection is fit to fork. `drawn` are the generators that it used.

    `collect_again` takes a hash seed, and may return why it could not.
    """
    seed = hash_seed("fork", 1, is_worker=False)
    second = collect_again(seed if planned.sets_hash_seeds else planned.users_hash_seed)
    if isinstance(second, str):
        return _with_one_template(
            planned, items, f"a second process cannot collect the suite: {second}"
        )
    method = choose_start_method(None, second.hazards)
    if method.name != "fork":
        return replace(planned, method=method)
    own = checksums(items)
    if differing := [i for i in items if second.tests.get(key_of(i)) != own[key_of(i)]]:
        why = f"the id or the parameters of {differing[0].nodeid} differ from process to process"
        return _with_one_template(replace(planned, keeps_second=bool(drawn)), differing, why)
    if drawn:
        why = f"collection drew from {drawn[0]}'s unseeded generator, and each rank needs its own"
        return replace(planned, method=StartMethod("forkserver", why))
    return planned


def _with_one_template(planned: Templates, items: Sequence[pytest.Item], why: str) -> Templates:
    remark = (
        f"all ranks of {count(len(items), 'test')} are forks of the pytest process, "
        f"with one hash order, because {why}"
    )
    return replace(planned, one_template_tests=frozenset(items), remark=remark)


@dataclass(frozen=True)
class StartMethod:
    """Under `fork` all ranks share two templates, under `forkserver` each has one, else none."""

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
