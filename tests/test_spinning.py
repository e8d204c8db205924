"""A thread that spins inside a native library is told from one that is busy elsewhere."""

import ctypes
import os
import threading
import time

import pytest
from inner_run import wait_for

from pytest_distparallel.rank.spinning import is_spinning_in

libc = ctypes.CDLL(None)


@pytest.fixture
def lock():
    held = ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(held), 0)
    libc.pthread_spin_lock(ctypes.byref(held))
    yield ctypes.byref(held)
    libc.pthread_spin_unlock(ctypes.byref(held))


def started(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread.ident


def test_a_spinning_thread_is_found_in_its_own_library_only(lock):
    ident = started(libc.pthread_spin_lock, lock)
    wait_for(lambda: is_spinning_in(ident, ["libc.so"]))
    assert not is_spinning_in(ident, ["libm.so", "libcuda.so"])


def test_a_sleeping_thread_is_not_disturbed(lock):
    started(libc.pthread_spin_lock, lock)
    reader, writer = os.pipe()
    results = []
    ident = started(lambda: results.append(libc.read(reader, ctypes.create_string_buffer(1), 1)))
    wait_for(lambda: not is_spinning_in(ident, ["libc.so"]))
    time.sleep(0.05)
    assert not is_spinning_in(ident, ["libc.so"])
    os.write(writer, b"x")
    wait_for(lambda: results)
    assert results == [1]
    os.close(reader), os.close(writer)
