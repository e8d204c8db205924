"""A watched process: it tracks its calls as a rank does, for as long as one default group lasts.

Whatever goes wrong here, the process goes on unwatched.
"""

from __future__ import annotations

import contextlib
import inspect
import secrets
import socket
import sys as real_sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch as real_torch

from pytest_distparallel import devices
from pytest_distparallel.comms import threads
from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.describe import Buffers
from pytest_distparallel.comms.events import Listener
from pytest_distparallel.comms.groups import GroupRequest
from pytest_distparallel.comms.journal import Journal
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.comms.listeners import make_tracker
from pytest_distparallel.comms.probe import Responder
from pytest_distparallel.comms.streams import Home
from pytest_distparallel.comms.waits import innermost_store, is_torchs_own
from pytest_distparallel.compat import (
    interception,
    name_check,
    patches,
    private_python,
    private_torch,
)
from pytest_distparallel.compat.originals import functools, os, signal, threading, time
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.codec import Message, decode
from pytest_distparallel.protocol.specs import Tracking
from pytest_distparallel.protocol.watching import (
    Abort,
    AtHome,
    Joined,
    Left,
    Quit,
    Terms,
    Unwatchable,
)
from pytest_distparallel.sim.extension import extension
from pytest_distparallel.sim.loading import loaded_type
from pytest_distparallel.watch import exits
from pytest_distparallel.world import World

_ENDS = Patch(
    Where.CHECKS,
    "In a watched process, `_update_default_pg` and `os._exit`",
    "To tell the watcher that a rank has done with its world",
)
# For the watcher's greeting. It may have to start first, on a busy machine.
_PATIENCE = 20.0
# For a probe's answer. It may need a lock in which a signal's handler has interrupted us.
_PROBE_PATIENCE = 2.0
_PAUSE, _MOST_PAUSES = 0.002, 25
_WORLD_KEY = "distparallel/world"

_member: _Member | None = None
_has_patched = False


def make_group(
    address: str,
    least_size: int,
    create: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Any:
    """In place of torch's function, which makes every group."""
    __tracebackhide__ = True
    request = GroupRequest.among(inspect.signature(create).bind(*arguments, **keywords).arguments)
    proceed = functools.partial(create, *arguments, **keywords)
    if request.group_desc == private_torch.DEFAULT_GROUP_DESCRIPTION:
        leave(has_failed=False)
        if _has_processes(request, least_size):
            _join(address, request)
    elif _member and not request.global_ranks_in_group:
        # A second world beside the default group, as between a trainer and its inference servers.
        made = proceed()
        _member.tracker.ignore(made[0])
        return made
    return _member.create(proceed, request) if _member else proceed()


def _has_processes(request: GroupRequest, least_size: int) -> bool:
    """Not a fake world, nor one of threads. MPI's ranks are known only once the group is made."""
    if request.backend == "fake" or request.group_size < least_size:
        return False
    return request.group_size == 1 or not isinstance(innermost_store(request.store), dist.HashStore)


def _join(address: str, request: GroupRequest) -> None:
    global _member, _has_patched
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_PATIENCE)
        connection.connect(address)
        greeting, (journal,), *_ = socket.recv_fds(connection, 1 << 16, 1)
    except (OSError, ValueError):
        # The watcher has gone, or wants none of us.
        return connection.close()
    os.set_inheritable(journal, False)
    channel, terms = Channel(connection), decode(greeting)
    assert isinstance(terms, Terms)
    try:
        name_check.require(name_check.CHECKS, RuntimeError)
        # Those of an earlier world, or of the process that this one is a fork of.
        patches.undo_all(Where.CHECKS)
        world, rank = _name_world(request.store), int(request.group_rank or 0)
        channel.send(Joined(world, rank, int(request.group_size), os.getpid()))
        _member, _has_patched = _Member(channel, journal, terms, request), True
    except Exception as error:
        channel.send(Unwatchable(f"{type(error).__name__}: {error}".partition("\n")[0]))
        patches.undo_all(Where.CHECKS)
        channel.close()
        os.close(journal)


def _name_world(store: Any) -> str:
    """Only its store knows which processes are one world. The first to ask names it."""
    name = type(store).__name__
    # Another kind of store need not have that method.
    with contextlib.suppress(*[] if is_torchs_own(store) else [Exception]):
        name = store.compare_set(_WORLD_KEY, "", secrets.token_hex(8)).decode()
    # torchrun's store outlives a restart.
    return f"{name} {os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"


def tidy_up() -> None:
    global _has_patched
    if _has_patched and not _member:
        _has_patched = False
        patches.undo_all(Where.CHECKS)


def leave(has_failed: bool) -> None:
    global _member
    member, _member = _member, None
    if member:
        member.say_goodbye(has_failed)


def let_threads_finish() -> None:
    """As Python is about to be finalised, after which a thread that needs the GIL aborts.

    A backend's thread needs it to drop a tensor that has passed through our kernels.
    """
    for _ in range(_MOST_PAUSES):
        time.sleep(_PAUSE)
        if threads.are_others_asleep():
            return


def _leave_as_the_group_ends() -> None:
    """The process may live on, as one of a pool does."""
    leave(exits.is_failing())


def _leave_as_a_fork_ends(status: int) -> None:
    leave(exits.is_a_failure(status))


def _forget_in_a_fork() -> None:
    global _member
    member, _member = _member, None
    if member:
        member.let_go()


os.register_at_fork(after_in_child=_forget_in_a_fork)


class _Member:
    def __init__(self, channel: Channel, journal: int, terms: Terms, request: GroupRequest) -> None:
        self._channel, self._journal = channel, Journal(journal, channel.send)
        self._ledger = ledger = Ledger(self._journal, channel.send if terms.trace else None)
        ledger.begin(terms.deadline or ledger.deadline)
        self.create: Callable[..., Any]
        world, tracking = _place(request, terms)
        callers, home = Callers(), _home(world) if loaded_type() else None
        listeners = [_Homecoming(channel.send)] if home else []
        self.tracker = make_tracker(ledger, callers, world, tracking, channel.send, home, listeners)
        self.tracker.install(intercept_creation=functools.partial(setattr, self, "create"))
        self.tracker.begin(terms.allow)
        exits.watch()
        _ENDS.undone_by(interception.before_sudden_exit(_leave_as_a_fork_ends))
        private_torch.after_default_group(_ENDS, _leave_as_the_group_ends)
        _ENDS.undone_by(interception.hide_frames())
        # The thread inherits this mask, so that it takes none of the program's signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            responder = Responder(channel, channel.send, ledger, callers, tracking)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._responder, responder.phase, responder.obey = responder, "call", self._obey
        ask = extension().blocked_threads if loaded_type() else lambda: None
        responder.watch_device(world.device.type, ask)
        responder.learn_device_waits(world.device)
        responder.meshes.install(None)

    def _obey(self, order: Message) -> None:
        if isinstance(order, Terms):
            self.tracker.begin(order.allow)
        elif isinstance(order, Abort):
            for group in private_torch.live_groups():
                group.abort()
        elif isinstance(order, Quit):
            for stream in (real_sys.stdout, real_sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            private_python.exit_at_once(0)

    def say_goodbye(self, has_failed: bool) -> None:
        self._responder.stop(_PROBE_PATIENCE)
        self.tracker.finish(is_clean=not has_failed)
        with self._ledger.lock:
            self._channel.send(Left(self._ledger.tally(), self._journal.unsent(), has_failed))
            self._journal.close()
        # Closing alone would not wake the thread that answers probes.
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        self._channel.close()

    def let_go(self) -> None:
        """In a fork, where no other thread is left to release a lock."""
        self._ledger.lock = threading.RLock()
        self._journal.close()
        self._channel.close_in_fork()


def _place(request: GroupRequest, terms: Terms) -> tuple[World, Tracking]:
    """Without a look at any device, which would start its driver."""
    kind = loaded_type() or devices.built_in_accelerator() or "cpu"
    has_begun = getattr(real_torch.get_device_module(kind), "is_initialized", bool)()
    if not (loaded_type() or has_begun) and devices.serves_only_the_host(request.backend, kind):
        kind = "cpu"
    selection = devices.as_found_in_a_process(kind, request.backend, str(torch.__version__))
    rank, size = int(request.group_rank or 0), int(request.group_size)
    tracking = Tracking(
        terms.checks,
        selection.device.asynchronous,
        selection.runs_in_order,
        selection.backends_with_tags,
        selection.follows_rewrite(os.environ),
        False,
        terms.idle_threads,
    )
    return World(rank, size, rank, torch.device(kind), selection.backend), tracking


def _home(world: World) -> Home:
    """By torchrun's variables, if those are of this world."""
    place = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if all(map(str.isdecimal, place)) and int(place[0]) == world.rank:
        first = world.rank - int(place[1])
        return Home(world.device.type, int(place[1]), range(first, first + int(place[2])))
    return Home(world.device.type, world.rank, range(world.size))


class _Homecoming(Listener):
    """A rank tells only as its test ends whether it kept to its own device."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send, self._has_told = send, False

    def call_recorded(self, call: Call, buffers: Buffers) -> None:
        self.work_ended(is_clean=True)

    def work_ended(self, is_clean: bool) -> None:
        if not self._has_told and extension().has_used_own_device():
            self._has_told = True
            self._send(AtHome())
