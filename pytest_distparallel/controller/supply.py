"""Where new ranks come from: the hosts, their start method, and each rank's place."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_distparallel.controller.hosts import Hosts, StartHost
from pytest_distparallel.controller.placement import Placement
from pytest_distparallel.controller.planning import Kind
from pytest_distparallel.devices import Device
from pytest_distparallel.outcomes import Environment
from pytest_distparallel.wire.specs import RankSpec

# On top of the deadline. A driver and its communicators can take long to come up.
_START_ALLOWANCE = 5.0
_DRIVER_ALLOWANCE = 120.0


@dataclass
class Supply:
    hosts: Hosts
    placement: Placement
    device: Device
    environment: Environment
    # The processor time that this process took to collect. A spawned rank has as much to do.
    own_start_up: float
    spawn_host: StartHost
    # Why spawned ranks would not be like this process, if they would not.
    spawn_refusal: str | None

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
        return self.placement.specs(pool, kind, machines, leased)

    def start_allowance(self, size: int) -> float:
        each = 4 * self.own_start_up if self.environment.start_method == "spawn" else 0.25
        turns = math.ceil(size / (os.cpu_count() or 1))
        on_cpu = self.device.tensor_type == "cpu"
        return each * turns + (_START_ALLOWANCE if on_cpu else _DRIVER_ALLOWANCE)

    def replace_lost_host(self) -> str | None:
        """Says so if it had to."""
        if not self.hosts.local_host_lost:
            return None
        # Tests have run in this process since it collected, so it is no longer fit to fork.
        self.environment = replace(self.environment, start_method="spawn")
        self.hosts.start_local_host(self.spawn_host)
        return "the ranks' host died; ranks are spawned from here on"
