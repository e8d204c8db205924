"""`MASTER_PORT` as the tests see it.

Where they make their own groups, it is a port that rank 0 has reserved, and on which nothing
listens. The kernel gives it to nobody by chance, yet a script that a test runs can serve a store
there, and the next script a fresh one. torchrun's lasting store would hand that one stale keys.

A `TCPStore` that a rank itself makes there finds what it would under torchrun: a server that is
already running, and that outlives it.
"""

from __future__ import annotations

import os

import torch.distributed as dist

from pytest_distparallel.internals import of_start_up
from pytest_distparallel.wire import ports

_reserved: list[ports.Reservation] = []
_servers: list[dist.Store] = []


def provide(rank: int, store: dist.Store, set_aside: bool) -> int:
    """Returns the port. Unless one is set aside, it is that of the world's own store."""
    address = os.environ["MASTER_ADDR"]
    if set_aside:
        if rank == 0:
            _reserved.append(ports.Reservation(address))
            store.set("master_port", str(_reserved[0].port))
        os.environ["MASTER_PORT"] = store.get("master_port").decode()
    port = int(os.environ["MASTER_PORT"])

    def before_store(wanted: object) -> None:
        if wanted == port:
            # With this, torch takes a store that cannot bind the port for a client.
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            if _reserved:
                _serve(address, port)

    of_start_up.watch_tcp_stores(before_store)
    return port


def _serve(address: str, port: int) -> None:
    try:
        listener = ports.listen_on(address, port)
    except OSError:
        # It is served already, by this process or by a script.
        return
    _servers.append(
        dist.TCPStore(
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
    )


def is_served() -> bool:
    """If so, the port is no longer free for a script, and the store holds a test's keys."""
    return bool(_servers)
