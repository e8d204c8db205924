"""A thread that is kept from a core is not taken for one that rests."""

import subprocess
import sys
import threading

from inner_run import PATIENCE, wait_for

from pytest_distparallel.comms.threads import is_resting

CROWDED = """
import hashlib, os, subprocess, sys, threading, time
from pytest_distparallel.comms.threads import is_asleep, is_resting

# As a rank is. Most releases of Python leave the parent's id in the main thread's `native_id`.
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

def look():
    while time.clock_gettime(clock) < start + 0.05:
        time.sleep(0.01)
    main = threading.main_thread().ident
    print(sum(is_resting(main) + is_asleep(main) for _ in range(40)), flush=True)
    hog.kill(), hog.wait(), os._exit(0)

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
spin = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
hog = subprocess.Popen([sys.executable, "-Sc", spin])
clock, start = time.pthread_getcpuclockid(threading.get_ident()), time.thread_time()
threading.Thread(target=look).start()
os.nice(10)
# With the GIL let go, so that all that it ever waits for is the core.
hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
"""


def test_a_thread_that_waits_for_a_core_is_neither_resting_nor_asleep():
    output = subprocess.check_output([sys.executable, "-c", CROWDED], timeout=PATIENCE)
    assert int(output) == 0


def test_a_thread_that_waits_for_an_event_is_resting():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        wait_for(lambda: is_resting(thread.ident))
    finally:
        done.set()
        thread.join()
