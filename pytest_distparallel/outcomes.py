"""How a test ended and what it ran on, as tests state it and reporters read it."""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass
from enum import Enum
from typing import TYPE_CHECKING, NoReturn

from pytest_distparallel.wording import count

if TYPE_CHECKING:
    import pytest

UNSUPPORTED_PREFIX = "unsupported: "
KNOWN_FAILURE_PREFIX = "known failure: "
# On a skip's report: a simulated device refused something, which no test can foresee.
REFUSED_FIELD = "distparallel_refused"
# On a call's report: it gave a simulated device no work.
UNUSED_FIELD = "distparallel_device_unused"
# On a teardown's report: why ranks were replaced during the test.
REPLACED_FIELD = "distparallel_replaced"
# On any report: processes that another launcher started for the test were watched.
WATCHED_FIELD = "distparallel_watched"


class WrongResult(AssertionError):
    """The code ran and gave a wrong value. Reports list such a test as "wrong"."""


def unsupported(reason: str) -> NoReturn:
    """Skip because the device or backend lacks a feature. Reports list it as "unsupported"."""
    __tracebackhide__ = True
    import pytest

    pytest.skip(UNSUPPORTED_PREFIX + reason)


class Fault(str, Enum):
    """How a distributed test failed."""

    FAILED = "failed"
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"


@dataclass(frozen=True)
class Environment:
    """What the distributed tests of a run really ran on."""

    device: str
    device_name: str
    backend: str
    world_size: int
    start_method: str
    torch_version: str
    machines: int = 1
    fallback: str | None = None
    # Why ranks are not forked from the pytest process.
    spawn_reason: str | None = None
    simulated: bool = False
    # How many devices a machine has, if that is fewer than its ranks at the run's world size.
    shared_devices: int | None = None
    # Which tests have ranks that are all forks of the pytest process, and why.
    one_hash_order: str | None = None
    # How many nodes --dist-nodes has laid one machine out as.
    nodes: int | None = None

    @property
    def layout(self) -> str:
        """The words that follow the world's size."""
        machines = f" on {self.machines} machines" * (self.machines > 1)
        nodes = f" laid out as {self.nodes} nodes" * bool(self.nodes)
        shared = self.shared_devices
        return machines + nodes + (f" sharing {count(shared, 'device')}" if shared else "")


@dataclass(frozen=True)
class RunFacts:
    """What a distributed test's reports carry besides pytest's own fields."""

    environment: Environment
    world_size: int
    fault: Fault | None = None

    def attach_to(self, report: pytest.TestReport) -> None:
        vars(report)["distparallel"] = _plain(self)

    @classmethod
    def of(cls, report: pytest.TestReport) -> RunFacts | None:
        """The facts of a distributed test's report; None for any other test."""
        facts = getattr(report, "distparallel", None)
        if facts is None:
            return None
        fault = facts["fault"] and Fault(facts["fault"])
        return cls(Environment(**facts["environment"]), facts["world_size"], fault)


@functools.cache
def _plain(facts: RunFacts) -> dict[str, object]:
    """Values that survive xdist's serialisation. Cached, as a long run keeps every report."""
    return asdict(facts) | {"fault": facts.fault and facts.fault.value}
