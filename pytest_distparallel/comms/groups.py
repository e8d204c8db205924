"""Observes the making of groups, in which ranks wait for one another as in a collective."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.describe import describe_group, in_the_world, renumber
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.torch_originals import dist
from pytest_distparallel.protocol import lanes
from pytest_distparallel.rank import master_port
from pytest_distparallel.wording import name_ranks
from pytest_distparallel.world import World


class GroupCreation:
    def __init__(self, ledger: Ledger, callers: Callers, world: World, may_shrink: bool) -> None:
        self._may_shrink = may_shrink
        self._shrunk: Counter[int] = Counter()
        self._ledger, self._callers, self._world = ledger, callers, world
        # A test may make a world of its own, in which rank numbers are not ours.
        self.renumbered = False

    def install(self) -> None:
        private_torch.intercept_group_creation(self._create)
        private_torch.intercept_group_split(self._split)

    def _create(self, proceed: Callable[[], Any], request: private_torch.GroupRequest) -> Any:
        __tracebackhide__ = True
        name, ranks, rank, size, backend, _, timeout = request
        members = list(map(int, ranks))
        world, is_default = self._world, not members
        if is_default:
            self.renumbered = (rank, size) != (world.rank, world.size)
            members = list(range(size))
            self._ledger.worlds += 1
            renumber(())
            if self.renumbered and self._may_shrink and rank is not None:
                return self._shrink(proceed, rank, size)
        if self.renumbered:
            self._ledger.lose_count()
            return proceed()
        members = in_the_world(members)
        calls, is_member = [], world.rank in members
        if not is_default and backend != "fake":
            self._note_members(name, members)
        if private_torch.splits_default_group(request, is_member):
            calls += self._issue_split("new_group", dist.group.WORLD, timeout)
        if is_member and backend != "fake":
            kind = "init_process_group" if is_default else "new_group"
            calls.append(self._issue(kind, lanes.group_lane(name, members), members, timeout))
        return self._meet(calls, proceed)

    def _shrink(self, proceed: Callable[[], Any], rank: int, size: int) -> Any:
        """Survivors make a new default group. They say who is who, so that hangs can be proved."""
        __tracebackhide__ = True
        self._shrunk[size] += 1
        store: Any = master_port.world_store()
        key = f"survivors/{size}/{self._shrunk[size]}"
        store.append(key, f"{rank}:{self._world.rank} ")
        group = proceed()
        pairs = sorted(tuple(map(int, pair.split(b":"))) for pair in store.get(key).split())
        # A backend that connects on first use may not have waited for the others.
        if [new for new, _ in pairs] == list(range(size)):
            renumber([old for _, old in pairs])
            self.renumbered = False
        else:
            self._ledger.lose_count()
        return group

    def _note_members(self, name: str, members: Sequence[int]) -> None:
        """Ranks that stay out of a group must name the same members too."""
        fields = {
            "name": "new_group",
            "lane": lanes.roster_lane(self._ledger.worlds, name),
            "members": members,
        }
        self._ledger.remember(fields | {"site": self._callers.trace().site})

    def _split(self, proceed: Callable[[], Any], parent: dist.ProcessGroup, *_: object) -> Any:
        __tracebackhide__ = True
        calls = [] if self.renumbered else self._issue_split("split_group", parent, None)
        return self._meet(calls, proceed)

    def _issue_split(self, kind: str, parent: Any, timeout: timedelta | None) -> list[Call]:
        group = describe_group(parent)
        return [self._issue(kind, f"split {group.lane}", group.members, timeout)] if group else []

    def _issue(
        self, kind: str, lane: str, members: Sequence[int], timeout: timedelta | None
    ) -> Call:
        return self._ledger.issue(
            {
                "name": kind,
                "group": name_ranks(members),
                "lane": f"new {lane}",
                "members": tuple(members),
                "signature": "",
                "data": "",
                **self._callers.trace().fields(),
            },
            timeout=lambda: timeout.total_seconds() if timeout else None,
        )

    def _meet(self, calls: list[Call], proceed: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if not calls:
            return proceed()
        result = self._ledger.wait_for(calls, proceed)
        for call in calls:
            self._ledger.settle(call)
        return result
