"""Where new ranks come from: the hosts, their start method, and each rank's place."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pytest_distparallel.controller.hosts import Hosts
from pytest_distparallel.controller.placement import Placement
from pytest_distparallel.controller.plan import Kind
from pytest_distparallel.devices import Device
from pytest_distparallel.launch.methods import StartMethod
from pytest_distparallel.outcomes import Environment
from pytest_distparallel.protocol.ports import Reservation
from pytest_distparallel.protocol.specs import RankSpec

# On top of the deadline. A driver and its communicators can take long to come up.
_START_ALLOWANCE = 5.0
_DRIVER_ALLOWANCE = 120.0
# Processor time. A pytest process that is itself a fork has not spent it on importing torch.
_LEAST_START_UP = 2.0


@dataclass
class Supply:
    hosts: Hosts
    placement: Placement
    device: Device
    environment: Environment
    # The processor time that this process took to collect. A spawned rank has as much to do.
    own_start_up: float
    spawn_host: Callable[[], None]
    # Why spawned ranks would not be like this process, if they would not.
    spawn_refusal: str | None
    # Each with the pool that had it last.
    _ports: dict[Reservation, int] = field(default_factory=dict)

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
        return [
            replace(s, master_port=port) for s in self.placement.specs(pool, kind, machines, leased)
        ]

    def _master_port(self, pool: int, kind: Kind) -> int | None:
        """Ports are used again, since libraries name files after them and leave those behind."""
        # A fork server's ranks have the port that it collected with.
        is_fixed = self.environment.start_method == "forkserver" and not kind.is_worker
        if kind.init_process_group and not is_fixed:
            return None
        free = (
            port for port, last in self._ports.items() if is_fixed or not self.hosts.has_ranks(last)
        )
        reservation = next(free, None) or Reservation(self.hosts.address)
        self._ports[reservation] = pool
        return reservation.port

    def start_allowance(self, kind: Kind) -> float:
        size = kind.size
        is_forked = self.environment.start_method == "fork" and not kind.is_worker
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
