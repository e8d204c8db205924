"""Waits for a process to make a default group. Until then it imports next to nothing."""

from __future__ import annotations

import atexit
import functools
import sys
from dataclasses import dataclass
from typing import Any

from distparallel_autoload import WATCHER
from pytest_distparallel.compat.interception import leave_no_frames
from pytest_distparallel.compat.originals import os
from pytest_distparallel.compat.patches import Patch, Where, undo_all
from pytest_distparallel.watch import exits

_TRIGGER = Patch(
    Where.WATCHING,
    "`_new_process_group_helper`, and an exit handler",
    "To begin watching as a default group is made, and to tell of the process's end",
)
VARIABLE = Patch(
    Where.WATCHING,
    f"The environment variable `{WATCHER}`, on ranks and with `--dist-adopt`",
    "Child processes find their watcher",
)
_MEMBER = "pytest_distparallel.watch.member"


@dataclass
class _Addresses:
    """Remembered, as a test may clear its environment before it forks."""

    pid: int = 0
    own: str | None = None
    of_forks: str | None = None
    # Whether a world of one rank is left alone here.
    is_pytests: bool = False


_addresses = _Addresses()


def arm(address: str) -> None:
    """In a process that has inherited the variable, as torch's import ends."""
    _aim(address, address)
    exits.watch()


def arm_in_pytest(address: str, is_itself_watched: bool) -> None:
    """A launcher may make this process a rank. If one has started it, its world is that one's."""
    _aim(_addresses.own or (address if is_itself_watched else None), address)
    _addresses.is_pytests = True


def disarm_in_pytest(address: str) -> None:
    """Unless an outer run is watching this process."""
    if _addresses.own in (address, None):
        leave()
        tidy_up()
        _addresses.own = None
        undo_all(Where.WATCHING)
    _addresses.of_forks = _addresses.own


def arm_on_rank(address: str | None) -> None:
    """For its descendants alone."""
    leave()
    tidy_up()
    _aim(None, address)
    if address:
        VARIABLE.set_item(os.environ, WATCHER, address)
    else:
        os.environ.pop(WATCHER, None)


def leave(has_failed: bool = False) -> None:
    """This process's world, if it has one."""
    if member := sys.modules.get(_MEMBER):
        member.leave(has_failed)


def tidy_up() -> None:
    """In the pytest process, whose later tests get stock torch back once it has left its world."""
    if member := sys.modules.get(_MEMBER):
        member.tidy_up()


def _aim(own: str | None, of_forks: str | None) -> None:
    vars(_addresses).update(vars(_Addresses(os.getpid(), own, of_forks)))
    if own or of_forks:
        _install()


@functools.cache
def _install() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    from pytest_distparallel.compat.private_torch import NEW_GROUP_FUNCTION

    create = getattr(dist.distributed_c10d, NEW_GROUP_FUNCTION, None)
    if create is None:
        return

    @functools.wraps(create)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        is_own = os.getpid() == _addresses.pid
        if (address := _addresses.own if is_own else _addresses.of_forks) is None:
            return create(*arguments, **keywords)
        from pytest_distparallel.watch import member

        least_size = 2 if is_own and _addresses.is_pytests else 1
        try:
            return member.make_group(address, least_size, create, arguments, keywords)
        except BaseException as error:
            leave_no_frames(error)
            raise

    _TRIGGER.set(dist.distributed_c10d, NEW_GROUP_FUNCTION, observed)
    # Now, so that it runs after the program's own, which may still communicate.
    atexit.register(_at_exit)
    _TRIGGER.undone_by(lambda: atexit.unregister(_at_exit))
    _TRIGGER.undone_by(_install.cache_clear)


def _at_exit() -> None:
    if member := sys.modules.get(_MEMBER):
        member.leave(exits.has_failed())
        member.let_threads_finish()
    exits.let_go()
