"""Decides, from a test's marker and the run's options, which ranks it gets. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_distparallel.controller import nodes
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
    # How many nodes their one machine is laid out as.
    nodes: int = 1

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


def plan_for(
    demand: Demand | None, selection: Selection, options: Options, machines: Sequence[int] = ()
) -> Plan:
    """`demand` is None for a test that only --dist-all makes distributed.

    `machines` has the machine of each of torchrun's processes.
    """
    checks = check_level(demand.checks if demand else None, selection, options)
    if demand is None:
        kind = Kind(selection.world_size, False, False, checks=checks)
        kind = _as_nodes(kind, options.nodes, machines)
        return Plan(kind, options.isolate, allow=frozenset(options.allow))
    wanted = demand.nodes or options.nodes
    if demand.sizes:
        size = demand.sizes[0]
        # Only the option can exceed a size. A rank for each node is the nearest to it.
        wanted = wanted and min(wanted, size)
    elif wanted and len(set(machines)) < 2:
        size = nodes.default_size(selection, wanted, demand.min_size)
    else:
        size = max(selection.world_size, demand.min_size)
    kind = Kind(size, demand.init_process_group, checks=checks, may_die=frozenset(demand.may_die))
    if selection.cap is not None and size > selection.cap:
        limit = (
            f"--dist-world-size is {selection.cap}"
            if options.world_size
            else f"only {selection.cap} can run here"
        )
        on_nodes = f" for {wanted} nodes" if wanted and wanted > 1 else ""
        return _lacking(kind, f"needs {size} ranks{on_nodes}, and {limit}", options)
    if wanted and (obstacle := nodes.obstacle(selection, size, wanted, machines)):
        return _lacking(kind, obstacle, options)
    kind = _as_nodes(kind, wanted, machines)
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


def _as_nodes(kind: Kind, wanted: int | None, machines: Sequence[int]) -> Kind:
    """Ranks on several machines have those for their nodes."""
    return replace(kind, nodes=wanted) if wanted and len(set(machines[: kind.size])) < 2 else kind


def _lacking(kind: Kind, shortage: str, options: Options) -> Plan:
    if options.strict and not shortage.startswith(UNSUPPORTED_PREFIX):
        return Plan(kind, error=f"{shortage}: --dist-strict forbids the skip; deselect the test")
    return Plan(kind, skip=shortage)
