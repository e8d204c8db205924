"""A thread that spins inside a native library is told from one that is busy elsewhere."""

import ctypes
import os
import subprocess
import sys
import threading

import pytest
from inner_run import wait_for

from pytest_distparallel.comms.device_waits import spinning_in
from pytest_distparallel.protocol import lifetime, proc

PR_SET_NAME = 15
libc = ctypes.CDLL(None)


class OldLibc(ctypes.PyDLL):
    """glibc before 2.30, as on RHEL 8."""

    def __getitem__(self, name):
        if name == "tgkill":
            raise AttributeError(name)
        return super().__getitem__(name)


@pytest.fixture(params=[ctypes.PyDLL, OldLibc], ids=["this-libc", "without-tgkill"])
def each_libc(request, monkeypatch):
    monkeypatch.setattr(lifetime, "_libc", request.param(None))


@pytest.fixture
def start():
    """Starts a thread, which is given a held spin lock and a pipe that is written to at the end."""
    lock, (reader, writer), started = ctypes.byref(ctypes.c_int()), os.pipe(), []
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)

    def start(function):
        started.append(threading.Thread(target=function, args=(lock, reader)))
        started[-1].start()
        return started[-1]

    yield start
    libc.pthread_spin_unlock(lock)
    os.write(writer, b"x")
    for thread in started:
        thread.join()
    os.close(reader)
    os.close(writer)


def test_a_spinning_thread_is_found_in_its_own_library_only(start, each_libc):
    ident = start(lambda lock, _: libc.pthread_spin_lock(lock)).ident
    wait_for(lambda: spinning_in(["libc.so"], [ident]) == [ident])
    assert not spinning_in(["libm.so", "libcuda.so"], [ident])


def test_a_sample_that_is_counted_late_does_no_harm():
    # With no pause after the last signal, its handler is often still running when sampling ends.
    program = """if True:
        import ctypes, os, sys, threading
        from pytest_distparallel.comms import device_waits

        libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
        libc.pthread_spin_init(lock, 0)
        libc.pthread_spin_lock(lock)
        thread = threading.Thread(target=libc.pthread_spin_lock, args=(lock,))
        thread.start()
        device_waits._SAMPLES, device_waits._SAMPLE_MICROSECONDS = 2, 0
        sys.setswitchinterval(1e-5)
        os.sched_setaffinity(thread.native_id, one_core := {min(os.sched_getaffinity(0))})
        os.sched_setaffinity(0, one_core)
        (code,) = device_waits._code_of(("libc.so",))
        found = [device_waits._is_seen_within(thread.native_id, code) for _ in range(10_000)]
        os._exit(0 if any(found) else 1)
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_a_thread_that_has_ended_is_passed_over(start):
    thread = start(lambda *_: None)
    wait_for(lambda: proc.thread_state(thread.native_id) is None)
    assert not spinning_in(["libc.so"], [thread.ident])


def test_autograds_thread_is_found_unasked(start, each_libc):
    def spin(lock, _):
        libc.prctl(PR_SET_NAME, b"pt_autograd_0")
        libc.pthread_spin_lock(lock)

    task = start(spin).native_id
    wait_for(lambda: spinning_in(["libc.so"], []) == [task])


def test_a_thread_that_sleeps_in_the_library_is_left_alone(start):
    thread = start(lambda _, reader: libc.poll((ctypes.c_int * 2)(reader, 1), 1, -1))
    wait_for(lambda: all(proc.thread_state(thread.native_id) == "S" for _ in range(100)))
    assert not spinning_in(["libc.so"], [thread.ident])
    assert thread.is_alive()
