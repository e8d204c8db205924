"""What a new rank is given: its host, its device, its environment variables and its port."""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from pytest_distparallel import devices
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.controller import nodes
from pytest_distparallel.controller.hosts import Hosts
from pytest_distparallel.controller.loading import sizing_variables
from pytest_distparallel.controller.plan import Kind
from pytest_distparallel.controller.start_method import StartMethod, Templates
from pytest_distparallel.devices import Device, Selection
from pytest_distparallel.integrations import coverage
from pytest_distparallel.integrations.frameworks.mismatch import USE_CPU
from pytest_distparallel.launch import rank_variables
from pytest_distparallel.options import Options
from pytest_distparallel.outcomes import Environment
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank.master_port import ReservedPorts

# On top of the deadline. A driver and its communicators can take long to come up.
_START_ALLOWANCE = 5.0
_DRIVER_ALLOWANCE = 120.0
# Processor time. A pytest process that is itself a fork has not spent it on importing torch.
_LEAST_START_UP = 2.0


@dataclass
class NewRanks:
    hosts: Hosts
    placement: Placement
    device: Device
    environment: Environment
    # The processor time that this process took to collect. A spawned rank has as much to do.
    own_start_up: float
    spawn_host: Callable[[], None]
    # Why spawned ranks would not be like this process, if they would not.
    spawn_refusal: str | None
    # Hears of all ranks that are about to start.
    note: Callable[[Sequence[RankSpec]], None] = lambda _: None
    _ports: ReservedPorts = field(default_factory=ReservedPorts)

    @property
    def obstacle(self) -> str | None:
        """Why there can be no more ranks in this run."""
        if self.hosts.lost_machine is not None:
            return f"lost a host on machine {self.hosts.lost_machine}"
        if self.hosts.local_host_lost and self.spawn_refusal:
            return f"the ranks' host died, and {self.spawn_refusal}"
        return None

    @property
    def holds_devices(self) -> bool:
        return self.device.count is not None

    def specs(self, pool: int, kind: Kind, leased: Sequence[int] | None) -> list[RankSpec]:
        machines = [self.hosts.machine_of(rank) for rank in range(kind.size)]
        port = self._master_port(pool, kind)
        specs = self.placement.specs(pool, kind, machines, leased)
        self.note(specs)
        return [replace(spec, master_port=port) for spec in specs]

    def _method(self, kind: Kind) -> str:
        return self.placement.templates.source(kind, 0)[0]

    def _master_port(self, pool: int, kind: Kind) -> int | None:
        """None where it is that of the world's store."""
        # A fork server's ranks have the port that it collected with.
        is_fixed = self._method(kind) == "forkserver" and not kind.is_worker
        if kind.init_process_group and not is_fixed:
            return None
        hosts = self.hosts
        return self._ports.take(pool, hosts.address, lambda p: is_fixed or not hosts.has_ranks(p))

    def start_allowance(self, kind: Kind) -> float:
        size = kind.size
        is_forked = self._method(kind) == "fork" and not kind.is_worker
        each = 0.25 if is_forked else 4 * max(self.own_start_up, _LEAST_START_UP)
        turns = math.ceil(size / (os.cpu_count() or 1))
        on_cpu = self.device.tensor_type == "cpu"
        return each * turns + (_START_ALLOWANCE if on_cpu else _DRIVER_ALLOWANCE)

    def replace_lost_host(self) -> str | None:
        """Says so if it had to."""
        if not self.hosts.local_host_lost:
            return None
        # Tests have run in this process since it collected, so it is no longer fit to fork.
        self.spawn_host()
        if self.environment.start_method == "forkserver":
            return "the ranks' host died; their fork servers start again"
        self.environment = replace(self.environment, start_method="spawn")
        self.placement.templates = replace(self.placement.templates, method=StartMethod("spawn"))
        return "the ranks' host died; ranks are spawned from here on"


def apparent_machines(machines: Sequence[int], device_count: int | None) -> Sequence[int]:
    """Split each machine with more ranks than devices, so that `LOCAL_RANK` names a device."""
    if device_count is None or max(map(machines.count, machines)) <= device_count:
        return machines
    parts = [
        (machine, _local_place(rank, machines)[0] // device_count)
        for rank, machine in enumerate(machines)
    ]
    numbers = {part: number for number, part in enumerate(dict.fromkeys(parts))}
    return [numbers[part] for part in parts]


def _local_place(rank: int, machines: Sequence[int]) -> tuple[int, int]:
    """A rank's number on its machine, and how many ranks that machine has."""
    return machines[:rank].count(machines[rank]), machines.count(machines[rank])


class Placement:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        selection: Selection,
        basetemp: Path,
        templates: Templates,
        watcher: str | None = None,
    ) -> None:
        self.templates, self._watcher = templates, watcher
        self._config, self._selection, self._basetemp = config, selection, basetemp
        self._imports = (*selection.rank_imports, *options.imports)
        self._coverage = coverage.current_settings()
        self._options = options
        self._seed = secrets.randbits(32)

    def specs(
        self, pool: int, kind: Kind, machines: Sequence[int], leased: Sequence[int] | None
    ) -> list[RankSpec]:
        """`machines` has each rank's machine; `leased` the devices to keep to, if not all."""
        selection = self._selection
        per_machine = selection.device.count if selection.poses_as_machines else None
        if kind.nodes > 1:
            apparent: Sequence[int] = nodes.layout(kind.size, kind.nodes)
        else:
            apparent = apparent_machines(machines, per_machine)
        return [self._spec(pool, kind, r, machines, apparent, leased) for r in range(kind.size)]

    def _spec(
        self,
        pool: int,
        kind: Kind,
        rank: int,
        machines: Sequence[int],
        apparent: Sequence[int],
        leased: Sequence[int] | None,
    ) -> RankSpec:
        selection, device = self._selection, self._selection.device
        node, (local_rank, local_size) = apparent[rank], _local_place(rank, apparent)
        variables = rank_variables.for_rank(
            rank, kind.size, local_rank, local_size, node, len(set(apparent))
        )
        if kind.is_worker:
            variables = {}
        if apparent != machines and selection.host_id_variable:
            is_shared = kind.nodes == 1 or selection.shares_devices(kind.size)
            host = f"rank{rank}" if is_shared else f"node{node}"
            variables[selection.host_id_variable] = f"distparallel-{host}"
        count = device.count_for(kind.size if kind.nodes > 1 else local_size)
        index = local_rank % count if count else 0
        variables |= sizing_variables(device, count, kind.memory or self._options.memory)
        # A world that has more devices than there are leases shares none with another.
        leased = leased if count == device.count else None
        visible = leased
        if count and kind.nodes > 1:
            visible = nodes.devices_of(node, local_size, leased or range(count))
        if visible and device.visibility_variable:
            # One mask for a whole node: backends fail or slow down on a mask for each rank.
            variable = device.visibility_variable
            variables[variable] = devices.visibility_mask(variable, visible, os.environ)
        elif leased:
            index = leased[local_rank]
        for added in reversed(
            self._config.hook.pytest_distparallel_rank_environment(
                rank=rank, size=kind.size, local_rank=local_rank, device=device
            )
        ):
            variables |= {name: str(value) for name, value in added.items()}
        is_one_machine = len(set(machines)) == 1
        defaults = devices.default_variables(
            selection, *_local_place(rank, machines), one_machine=is_one_machine
        )
        if not kind.is_worker:
            defaults |= rank_variables.DEFAULT_ROLE
        if device.tensor_type == "cpu" and not kind.is_worker:
            # Without it accelerate takes each CPU rank for a process of its own.
            defaults[USE_CPU] = "1"
        method, hash_seed = self.templates.source(kind, rank)
        return RankSpec(
            rank=rank,
            size=kind.size,
            local_rank=local_rank,
            node=node,
            variables=variables,
            default_variables=defaults,
            device_type=device.tensor_type,
            device_index=None if device.tensor_type == "cpu" else index,
            backend=selection.backend,
            capabilities=sorted(selection.capabilities),
            asynchronous=device.asynchronous,
            runs_in_order=selection.runs_in_order,
            backends_with_tags=selection.backends_with_tags,
            # A bound group makes each new one by a split, in which the dead would have to join.
            bind_group_to_device=selection.binds_group_to_device and not kind.may_die,
            init_process_group=kind.init_process_group,
            reset_between_tests=kind.reset_between_tests,
            imports=self._imports,
            basetemp=str(self._basetemp / f"world{pool}-rank{rank}"),
            coverage=self._coverage,
            seed=self._seed,
            method=method,
            hash_seed=hash_seed,
            is_worker=kind.is_worker,
            checks=kind.checks,
            follows_rewrite=selection.follows_rewrite(os.environ),
            variation=kind.variation,
            may_die=sorted(kind.may_die),
            logs=private_pytest.logs_in_use(self._config),
            options=vars(self._options),
            watcher=self._watcher if is_one_machine and kind.checks != "off" else None,
        )
