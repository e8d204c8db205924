"""Tests that make their own groups can use MASTER_PORT, from a script or for a store."""

import socket

import pytest

from pytest_distparallel.protocol.channel import LOOPBACK, listen_on
from pytest_distparallel.rank.master_port import Reservation

TESTS = """
    import os, subprocess, sys, pytest, torch.distributed as dist

    pytestmark = pytest.mark.world(2, init_process_group=False)
    SCRIPT = '''
    import os, torch.distributed as dist
    store, rank, size = next(dist.rendezvous("env://"))
    assert store.add(f"visits{rank}", 1) == 1
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    dist.barrier()
    dist.destroy_process_group()
    '''

    def master():
        return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

    @pytest.mark.parametrize("turn", range(2))
    def test_own_store(world, turn):
        store = dist.TCPStore(*master(), 2, world.rank == 0)
        assert store.add(f"visits{world.rank}", 1) == 1
        del store
        # The server has outlived rank 0's store.
        assert dist.TCPStore(*master()).add(f"visits{world.rank}", 1) == 2

    def test_scripts_between_groups_of_its_own():
        for _ in range(2):
            dist.init_process_group("gloo")
            dist.barrier()
            dist.destroy_process_group()
            subprocess.run([sys.executable, "-c", SCRIPT], check=True)

    @pytest.mark.world(2)
    def test_own_store_beside_the_default_group(world):
        store = dist.TCPStore(*master(), 2, world.rank == 0)
        store.set(str(world.rank), "here")
        assert store.get(str(1 - world.rank)) == b"here"
"""


def test_scripts_and_stores(project):
    project.write(test_it=TESTS)
    run = project.run("--dist-device=cpu", "--dist-world-size=2")
    assert list(run.outcomes.values()) == ["passed"] * 4


def test_a_reserved_port_is_in_use_yet_open_to_one_server_after_another():
    reservation = Reservation(LOOPBACK)
    for _ in range(2):
        with socket.socket() as other, pytest.raises(OSError):
            other.bind((LOOPBACK, reservation.port))
        listen_on(LOOPBACK, reservation.port).close()
