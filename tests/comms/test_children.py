"""The CPU time of a process's descendants is counted once, whether they live or have ended."""

import subprocess
import sys

from pytest_distparallel.comms.threads import cpu_seconds

WORKER = """if True:
    import sys, time
    # The kernel shows a program's name unescaped, among the numbers.
    with open("/proc/self/comm", "wb") as name:
        name.write(b"a) R 1 \\xff")
    while time.process_time() < 0.5:
        pass
    print(flush=True)
    sys.stdin.readline()
"""


def test_a_grandchilds_time_is_counted_once_whoever_holds_it():
    # The shell says when it has reaped the worker, and then waits for a line too.
    command = ["sh", "-c", '"$0" -Sc "$1"; echo; read line', sys.executable, WORKER]
    before, counted = cpu_seconds(), []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as sh:
        for _ in ("worker", "shell"):
            assert sh.stdout.readline() == b"\n"
            counted.append(cpu_seconds() - before)
            sh.stdin.write(b"\n")
    counted.append(cpu_seconds() - before)
    # The kernel rounds to hundredths of a second.
    assert all(0.45 < seconds < 0.9 for seconds in counted), counted
