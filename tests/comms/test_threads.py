"""Looking at a rank's threads neither hangs it nor changes it."""

import subprocess
import sys
import threading
import weakref

import pytest
from inner_run import PATIENCE

from pytest_distparallel.comms.threads import active_threads, innermost_frames

# Freeing a thread-local takes the lock that sys._current_frames() holds.
COLLECTS_WHILE_LOOKING = """
import gc, sys, threading
from pytest_distparallel.comms.threads import innermost_frames

def look(allocations):
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(gc.get_count()[0] + allocations)
    assert innermost_frames()[threading.get_ident()].f_back.f_code is look.__code__
    gc.set_threshold(700)

getattr(gc, sys.argv[1])()
for turn in range(2000):
    look(turn % 16)
print(gc.isenabled())
"""


@pytest.mark.parametrize(("switch", "enabled"), [("enable", "True"), ("disable", "False")])
def test_a_garbage_collection_cannot_hang_the_look_at_the_frames(switch, enabled):
    command = [sys.executable, "-c", COLLECTS_WHILE_LOOKING, switch]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE).strip() == enabled


@pytest.fixture
def another_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.mark.parametrize("read", [innermost_frames, active_threads])
def test_the_frames_are_let_go_without_a_garbage_collection(another_thread, read):
    def look():
        local = set()
        read()
        return weakref.ref(local)

    assert look()() is None
