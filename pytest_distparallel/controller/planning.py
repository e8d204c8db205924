"""Decides, from a test's marker and the run's options, which ranks it gets. Pure."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_distparallel.devices import Selection
from pytest_distparallel.settings import Demand, Settings
from pytest_distparallel.verdict.fate import Upkeep


@dataclass(frozen=True)
class Kind:
    """Tests of one kind can run on the same ranks."""

    size: int
    init_process_group: bool = True
    reset_between_tests: bool = True
    # Sets ranks aside for some tests, such as those of one adopted class.
    kept_for: str = ""
    # They stand in for another harness's workers.
    is_worker: bool = False

    @property
    def upkeep(self) -> Upkeep:
        return "reset" if self.reset_between_tests else "class" if self.is_worker else "suite"


@dataclass(frozen=True)
class Plan:
    kind: Kind
    isolate: bool = False
    timeout: float | None = None
    # A test that cannot run is skipped, or is an error, with this message.
    skip: str | None = None
    error: str | None = None


def plan_for(demand: Demand | None, selection: Selection, settings: Settings) -> Plan:
    """`demand` is None for a test that only --dist-all makes distributed."""
    if demand is None:
        return Plan(Kind(selection.world_size, False, False), settings.isolate)
    size = demand.sizes[0] if demand.sizes else max(selection.world_size, demand.min_size)
    kind = Kind(size, demand.init_process_group)
    if selection.cap is not None and size > selection.cap:
        limit = (
            f"--dist-world-size is {selection.cap}"
            if settings.world_size
            else f"only {selection.cap} can run here"
        )
        shortage = f"needs {size} ranks, and {limit}"
        if settings.strict:
            return Plan(
                kind, error=f"{shortage}: --dist-strict forbids the skip; deselect the test"
            )
        return Plan(kind, skip=shortage)
    isolate = settings.isolate or demand.isolate or not demand.init_process_group
    return Plan(kind, isolate, demand.timeout)
