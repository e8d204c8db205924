"""Observes the making of groups, in which ranks wait for one another, and of meshes."""

from __future__ import annotations

import importlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import distributed_c10d

from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.describe import describe_group, in_the_world, renumber
from pytest_distparallel.comms.events import Events
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.originals import functools
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_torch import backend_of, intercept_method
from pytest_distparallel.compat.torch_originals import dist
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation
from pytest_distparallel.wording import name_ranks
from pytest_distparallel.world import World

_GROUPS = Patch(
    Where.CHECKS,
    "`_new_process_group_helper` and `ProcessGroup.split_group`",
    "Ranks also wait for each other as they make a group",
)
_MESHES = Patch(
    Where.CHECKS,
    "`DeviceMesh.__init__` and `from_group`",
    "To give ranks' coordinates in a deadlock's report, and to clear DTensor's caches in time",
)


class GroupCreation:
    def __init__(self, ledger: Ledger, callers: Callers, world: World, events: Events) -> None:
        self._events = events
        self._shrunk: Counter[int] = Counter()
        self._ledger, self._callers, self._world = ledger, callers, world
        # A test may make a world of its own, in which rank numbers are not ours.
        self.renumbered = False

    def install(
        self,
        survivors_store: Callable[[], dist.Store] | None,
        intercept_creation: Callable[[Callable[..., Any]], None],
    ) -> None:
        self._survivors_store = survivors_store
        # Now, before a test can mock what it calls.
        private_torch.splits_only_for_its_own()
        intercept_creation(self._create)
        intercept_group_split(self._split)

    def _create(self, proceed: Callable[[], Any], request: GroupRequest) -> Any:
        __tracebackhide__ = True
        name, ranks, rank, size, backend, _, timeout, *_ = request
        members = list(map(int, ranks))
        world, is_default = self._world, not members
        if is_default:
            self.renumbered = (rank, size) != (world.rank, world.size)
            members = list(range(size))
            self._ledger.worlds += 1
            renumber(())
            if self.renumbered and self._survivors_store and rank is not None and backend != "fake":
                return self._shrink(proceed, self._survivors_store(), rank, size, timeout)
        if self.renumbered:
            self._ledger.lose_count()
            return proceed()
        members = in_the_world(members)
        calls, is_member = [], world.rank in members
        if not is_default and backend != "fake":
            self._note_members(name, members)
        if splits_default_group(request, is_member):
            calls += self._issue_split("new_group", dist.group.WORLD, timeout)
        if is_member and backend != "fake":
            kind = "init_process_group" if is_default else "new_group"
            calls.append(self._issue(kind, lanes.group_lane(name, members), members, timeout))
        return self._meet(calls, proceed)

    def _shrink(
        self,
        proceed: Callable[[], Any],
        store: Any,
        rank: int,
        size: int,
        timeout: timedelta | None,
    ) -> Any:
        """Survivors make a new default group. They say who is who, so that hangs can be proved."""
        __tracebackhide__ = True
        self._shrunk[size] += 1
        keys = [f"survivors/{size}/{self._shrunk[size]}/{each}" for each in range(size)]
        store.set(keys[rank], str(self._world.rank))
        group = proceed()
        try:
            # A backend that connects on first use has not waited for the others.
            store.wait(keys, timeout or store.timeout)
        except RuntimeError:
            self._ledger.lose_count()
        else:
            renumber([int(store.get(key)) for key in keys])
            self.renumbered = False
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
        self._events.timeout_given(calls[-1].timeout())
        result = self._ledger.wait_for(calls, proceed)
        for call in calls:
            self._ledger.settle(call)
        self._events.peers_freed(calls[-1].operation)
        return result


class GroupRequest(NamedTuple):
    """Some arguments of `_new_process_group_helper`, under their names there."""

    group_name: str
    # Empty for a default group.
    global_ranks_in_group: Sequence[int]
    group_rank: int | None
    group_size: int
    backend: str
    backend_options: object
    timeout: timedelta | None
    store: Any = None
    group_desc: str | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> GroupRequest:
        return cls._make(map(arguments.get, cls._fields))


def intercept_group_creation(observer: Callable[..., Any]) -> None:
    """Call `observer(proceed, request)` for each new group."""
    create = getattr(distributed_c10d, private_torch.NEW_GROUP_FUNCTION)
    signature = inspect.signature(create)

    @functools.wraps(create)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        proceed = functools.partial(create, *arguments, **keywords)
        return observer(proceed, GroupRequest.among(given))

    _GROUPS.set(distributed_c10d, private_torch.NEW_GROUP_FUNCTION, observed)


def intercept_group_split(observer: Callable[..., Any]) -> None:
    """Call `observer(proceed, parent, ...)` for each split, as a bound world makes for a mesh."""
    # torch 2.8 splits in Python, with no one call to watch.
    if hasattr(dist.ProcessGroup, "split_group"):
        intercept_method(_GROUPS, dist.ProcessGroup, "split_group", observer)


class Meshes:
    def __init__(self) -> None:
        # By the lane of each of a mesh's groups. The mesh itself would keep those alive.
        self._coordinates: dict[str, str] = {}

    def install(self, before_each: Callable[[], None] | None) -> None:
        watch_meshes(before_each, self._note)

    def _note(self, mesh: Any) -> None:
        groups = private_torch.groups_of_mesh(mesh)
        # In one dimension, a rank's number says as much.
        if len(groups) < 2:
            return
        places = [group.rank() for group in groups]
        names = mesh.mesh_dim_names or [f"dim{index}" for index in range(len(groups))]
        text = ", ".join(f"{name}={place}" for name, place in zip(names, places, strict=False))
        for group in filter(None, map(describe_group, groups)):
            self._coordinates[group.lane] = text

    def behind(self, latest_first: Iterable[Operation]) -> str:
        """Those in the mesh that was last used."""
        found = (self._coordinates.get(lanes.group_of(call.lane)) for call in latest_first)
        return next(filter(None, found), "")


def watch_meshes(before: Callable[[], None] | None, after: Callable[[Any], None]) -> None:
    """Around each mesh that makes groups, as a slice does not, and after one made from groups."""
    mesh: Any = importlib.import_module("torch.distributed.device_mesh").DeviceMesh
    initialise, from_group = mesh.__init__, mesh.from_group

    @functools.wraps(initialise)
    def initialised(self: object, /, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        makes_groups = keywords.get("_init_backend", True)
        if makes_groups and before:
            before()
        initialise(self, *arguments, **keywords)
        if makes_groups:
            after(self)

    @functools.wraps(from_group)
    def made(*arguments: Any, **keywords: Any) -> object:
        __tracebackhide__ = True
        after(result := from_group(*arguments, **keywords))
        return result

    _MESHES.set(mesh, "__init__", initialised)
    _MESHES.set(mesh, "from_group", staticmethod(made))


def splits_default_group(request: GroupRequest, is_member: bool) -> bool:
    """Whether this rank makes a new group by splitting the default one, which takes all ranks."""
    world = dist.group.WORLD
    if world is None or world.bound_device_id is None:
        return False
    # Not by asking torch's `_get_split_source`, which calls functions that a test may have mocked.
    device_type = world.bound_device_id.type
    parent = backend_of(world, device_type)
    # gloo can be split by `split_group` alone.
    can_split = hasattr(getattr(parent, "wrapped_pg", parent), "perform_nocolor_split")
    if not (parent.supports_splitting and can_split):
        return False
    pairs = private_torch.backend_config_of(world).split(",")
    pair = next(pair for pair in pairs if pair.startswith(f"{device_type}:"))
    spellings = {pair, pair.partition(":")[2], dist.Backend.UNDEFINED}
    is_same = not spellings.isdisjoint(request.backend.split(","))
    if private_torch.splits_only_for_its_own():
        return is_same and not getattr(request.backend_options, "lazy_init", False)
    # An older torch has those who stay out of a group split whatever its backend is.
    return is_same or not is_member
