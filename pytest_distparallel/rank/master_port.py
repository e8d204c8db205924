"""`MASTER_PORT` as the tests see it, and the world's store, to which groups made there are led.

Where tests make their own groups, and under a fork server, it is a port that the controller has
reserved, and on which nothing listens. The kernel gives it to nobody by chance, yet a script that a
test runs can serve a store there, and the next script a fresh one. torchrun's lasting store would
hand that one stale keys.

A `TCPStore` that a rank itself makes there finds what it would under torchrun: a server that is
already running, and that outlives it.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import os
import socket
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.protocol.channel import LOOPBACK, listen_on
from pytest_distparallel.protocol.specs import RankSpec

# The host imports this file, and may have no need of torch.
if TYPE_CHECKING:
    import torch.distributed as dist

_STORES = Patch(
    Where.CHECKS,
    "`_create_c10d_store` and `TCPStore.__init__`",
    "A store on `MASTER_PORT` finds a server, as under torchrun",
)
VARIABLES = ("MASTER_ADDR", "MASTER_PORT")
# The controller owns every deadline, and a rank at a debugger's prompt keeps its peers waiting.
PATIENCE = timedelta(days=1)


def variables(address: str, port: int) -> dict[str, str]:
    return dict(zip(VARIABLES, (address, str(port)), strict=True))


# In the pytest process


class ReservedPorts:
    """Ports are used again, since libraries name files after them and leave those behind."""

    def __init__(self) -> None:
        # Each with the pool that had it last.
        self._ports: dict[Reservation, int] = {}

    def take(self, pool: int, address: str, is_free: Callable[[int], bool]) -> int:
        """`is_free(pool)` says whether that pool's port can be given out again."""
        free = (port for port, last in self._ports.items() if is_free(last))
        reservation = next(free, None) or Reservation(address)
        self._ports[reservation] = pool
        return reservation.port


class Reservation:
    """A port that the kernel gives only to a server that asks for it by number.

    It is held by a connection whose listener has closed, as when a server restarts.
    """

    def __init__(self, address: str) -> None:
        with listen_on(address) as listener:
            self.port: int = listener.getsockname()[1]
            for end in socket.create_connection((LOOPBACK, self.port)), listener.accept()[0]:
                weakref.finalize(self, end.close)


def serve_store(address: str, listener: socket.socket) -> dist.TCPStore:
    import torch.distributed as dist

    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


# On a rank


class _Master:
    def __init__(self, spec: RankSpec, listener: int) -> None:
        self.spec, self.listener = spec, listener
        self.port = spec.master_port or spec.store_port
        self.server: dist.Store | None = None
        self._store: dist.Store | None = None
        self._is_opening = False
        self._counters: dict[int, Iterator[int]] = defaultdict(itertools.count)

    def store(self) -> dist.Store:
        """Opened late, since a process that holds one cannot be forked."""
        import torch.distributed as dist

        if self._store is None:
            serves, self._is_opening = self.listener >= 0, True
            self._store = dist.TCPStore(
                self.spec.address,
                self.spec.store_port,
                is_master=serves,
                timeout=PATIENCE,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=self.listener if serves else None,
            )
            self._is_opening = False
        return self._store

    def store_at(self, port: int, size: int) -> dist.Store | None:
        import torch.distributed as dist

        if port != self.port:
            return None
        # Each initialisation names its keys as the last one did, so each needs a prefix of its own.
        # They are counted by size, since a smaller world leaves some ranks out.
        return dist.PrefixStore(f"init{size}.{next(self._counters[size])}", self.store())

    def before_store(self, port: object) -> None:
        if port != self.port or self._is_opening:
            return
        if port == self.spec.store_port:
            self.store()
        # With this, torch takes a store that cannot bind the port for a client.
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        if port != self.spec.store_port:
            self._serve()

    def _serve(self) -> None:
        try:
            listener = listen_on(self.spec.address, self.port)
        except OSError:
            # It is served already, by a rank or by a script.
            return
        self.server = serve_store(self.spec.address, listener)


# The last is this rank's. Any other is that of the rank which left its fork server behind.
_masters: list[_Master] = []


def provide(spec: RankSpec, listener: int) -> None:
    """From now on, bare initialisations use the world's store."""
    if not _masters and spec.checks != "off":
        _intercept_rendezvous(lambda port, size: _masters[-1].store_at(port, size))
        _watch_tcp_stores(lambda port: _masters[-1].before_store(port))
    if not _masters or _masters[-1].spec is not spec:
        _masters.append(_Master(spec, listener))


def world_store() -> dist.Store:
    return _masters[-1].store()


def own_variables() -> dict[str, str]:
    """For a worker whose own harness would set them."""
    return variables(_masters[-1].spec.address, _masters[-1].port)


def is_served() -> bool:
    """If so, the port is no longer free for a script, and the store holds a test's keys."""
    return any(master.server is not None for master in _masters)


def _intercept_rendezvous(store_at: Callable[[int, int], dist.Store | None]) -> None:
    """Let `store_at(port, world_size)` supply the store for an env:// or tcp:// initialisation."""
    from pytest_distparallel.compat.private_torch import NEW_STORE_FUNCTION, RENDEZVOUS_MODULE

    module = importlib.import_module(RENDEZVOUS_MODULE)
    create = getattr(module, NEW_STORE_FUNCTION)
    names = list(inspect.signature(create).parameters)
    if "port" not in names:
        # Somebody's wrapper, which passes them on.
        names = ["hostname", "port", "rank", "world_size"]

    def create_or_reuse(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False), **keywords)
        store = store_at(given.get("port", 0), given.get("world_size", 0))
        return create(*arguments, **keywords) if store is None else store

    _STORES.set(module, NEW_STORE_FUNCTION, create_or_reuse)


def _watch_tcp_stores(observer: Callable[[object], None]) -> None:
    """Call `observer(port)` before each `TCPStore` is made."""
    from torch.distributed import TCPStore

    construct = TCPStore.__init__

    @functools.wraps(construct)
    def observed(store: Any, *arguments: Any, **keywords: Any) -> None:
        __tracebackhide__ = True
        observer(arguments[1] if len(arguments) > 1 else keywords.get("port"))
        construct(store, *arguments, **keywords)

    _STORES.set(TCPStore, "__init__", observed)
