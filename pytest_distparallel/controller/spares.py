"""Starts a world before its test needs it, while the last one runs or ends.

A spare has run no fixture or hook of the suite's, and is not heard until a test takes it.
So one that is in any doubt is killed, and the test starts ranks as it would have without it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pytest

from pytest_distparallel.controller.new_ranks import NewRanks
from pytest_distparallel.controller.plan import Kind
from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.devices import Device
from pytest_distparallel.options import Options
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.specs import RankSpec


def may_overlap(device: Device, is_leased: bool, is_under_torchrun: bool) -> bool:
    """Whether a world may start while another lives. A real device may have no room for both."""
    is_plain_cpu = device.tensor_type == "cpu" and device.count is None
    return (is_plain_cpu or device.simulated) and not (is_leased or is_under_torchrun)


def starts_with_users_code(config: pytest.Config, options: Options) -> bool:
    """Such code could see or disturb the running test, and would leave traces of unused ranks."""
    hooks = (
        config.hook.pytest_distparallel_rank_environment,
        config.hook.pytest_distparallel_rank_setup,
    )
    return bool(options.imports) or any(hook.get_hookimpls() for hook in hooks)


@dataclass
class _Spare:
    pool: Pool
    specs: Sequence[RankSpec]
    said: list[m.FromRank] = field(default_factory=list)

    @property
    def is_ready(self) -> bool:
        return sum(isinstance(each.message, m.Ready) for each in self.said) == len(self.specs)

    @property
    def has_failed(self) -> bool:
        return any(isinstance(each.message, m.StartFailed | m.Exited) for each in self.said)


class Spares:
    """At most one, of the kind that was started last: its templates are known to be ready."""

    def __init__(self, new_ranks: NewRanks) -> None:
        self._new_ranks, self._hosts = new_ranks, new_ranks.hosts
        self._spare: _Spare | None = None
        self._kind: Kind | None = None
        self._imports = 0

    def note_start(self, kind: Kind, pool: Pool, specs: Sequence[RankSpec]) -> None:
        """These ranks have come up, and were no spare."""
        self._imports = len(self._hosts.late_imports)
        # A new fork server has yet to repeat those imports.
        is_behind = pool.loaded and self._imports
        is_forked = all(spec.method != "spawn" for spec in specs)
        # If rank 0 may die this process serves the store, and a test could meet its threads.
        self._kind = kind if is_forked and not is_behind and 0 not in kind.may_die else None

    def _can_fork(self, kind: Kind) -> bool:
        """After a slow import the templates repeat it, and the host relays nothing meanwhile."""
        is_current = self._imports == len(self._hosts.late_imports)
        return kind == self._kind and is_current and not self._hosts.local_host_lost

    def can_start(self, kind: Kind) -> bool:
        return self._spare is None and self._can_fork(kind)

    def start(self, kind: Kind, pool: Pool, stream: bool) -> None:
        self._spare = spare = _Spare(pool, self._new_ranks.specs(pool.id, kind, None))
        self._hosts.listen(pool.id, spare.said.append)
        self._hosts.start_ranks(pool.id, spare.specs, 0, stream)

    def take(self, kind: Kind, patience: float) -> Pool | None:
        """The spare, once it is ready, if it is what a start would now give."""
        if (spare := self._spare) and self._can_fork(kind) and self._is_as_asked_now(spare, kind):
            spare.pool.wait_until(lambda: spare.is_ready or spare.has_failed, patience)
            if spare.is_ready and not spare.has_failed:
                self._spare = None
                spare.pool.take_over(spare.said)
                return spare.pool
        self.drop()
        return None

    def _is_as_asked_now(self, spare: _Spare, kind: Kind) -> bool:
        """A test in this process may have changed what goes into a rank's orders."""
        now = self._new_ranks.placement.specs(spare.pool.id, kind, [0] * kind.size, None)
        return now == [replace(spec, master_port=None) for spec in spare.specs]

    def drop(self) -> None:
        """No other is started until ranks have come up in the usual way."""
        spare, self._spare, self._kind = self._spare, None, None
        if spare:
            spare.pool.end(range(spare.pool.size), kill=True)
            spare.pool.close()
