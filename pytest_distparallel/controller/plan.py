"""Decides, from a test's marker and the run's options, which ranks it gets. Pure."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_distparallel.devices import Selection
from pytest_distparallel.options import Demand, Options
from pytest_distparallel.outcomes import UNSUPPORTED_PREFIX
from pytest_distparallel.verdict.fate import Upkeep
from pytest_distparallel.wording import count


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
    checks: str = "default"
    # The seed of their variation, under --dist-vary.
    variation: int | None = None
    may_die: frozenset[int] = frozenset()
    # Each simulated device's capacity, if a marker gives it.
    memory: int | None = None
    # They are all forks of the pytest process, which alone could collect their tests.
    needs_one_template: bool = False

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
    # The rules that are turned off.
    allow: frozenset[str] = frozenset()


def check_level(marked: str | None, selection: Selection, options: Options) -> str:
    """A run that is to rule the plugin out does so whatever a marker says."""
    if options.checks == "off":
        return "off"
    return marked or options.checks or ("all" if selection.device.simulated else "default")


def plan_for(demand: Demand | None, selection: Selection, options: Options) -> Plan:
    """`demand` is None for a test that only --dist-all makes distributed."""
    checks = check_level(demand.checks if demand else None, selection, options)
    if demand is None:
        kind = Kind(selection.world_size, False, False, checks=checks)
        return Plan(kind, options.isolate, allow=frozenset(options.allow))
    size = demand.sizes[0] if demand.sizes else max(selection.world_size, demand.min_size)
    kind = Kind(size, demand.init_process_group, checks=checks, may_die=frozenset(demand.may_die))
    if selection.cap is not None and size > selection.cap:
        limit = (
            f"--dist-world-size is {selection.cap}"
            if options.world_size
            else f"only {selection.cap} can run here"
        )
        shortage = f"needs {size} ranks, and {limit}"
        if options.strict:
            return Plan(
                kind, error=f"{shortage}: --dist-strict forbids the skip; deselect the test"
            )
        return Plan(kind, skip=shortage)
    if demand.memory:
        if not selection.device.memory_variable:
            lack = f"world(memory=) needs a simulated device, and this is {selection.device.type}"
            return Plan(kind, skip=UNSUPPORTED_PREFIX + lack)
        kind = replace(kind, memory=demand.memory)
    if (last := max(kind.may_die, default=0)) >= size:
        return Plan(
            kind,
            error=f"may_die names rank {last}, and the test has {count(size, 'rank')}: "
            f"give the world marker min_size={last + 1}",
        )
    isolate = any((options.isolate, demand.isolate, not demand.init_process_group, kind.may_die))
    return Plan(kind, isolate, demand.timeout, allow=frozenset((*options.allow, *demand.allow)))
