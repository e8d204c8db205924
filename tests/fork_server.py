"""Starts `python -m pytest` as a fork of a clean process that has imported torch already.

    the tests
      └─ server       this file as a script: imports, and then only forks
           └─ waiter  one for each run: tells the tests how it ended
                └─ pytest

The server never imports the plugin, so each run loads that afresh.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import multiprocessing.process
import os
import runpy
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import warnings

# Its value tells the processes of one run from all others, and always has this length.
MARK = "INNER_RUN"
MARK_LENGTH = 32


class ForkServer:
    def __init__(self, modules, env):
        self.env = env
        self._socket, theirs = socket.socketpair()
        # A file, like a run's log: Python chooses how to buffer its streams as it starts.
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno()), *modules],
                cwd="/",
                env=env | {MARK: "-" * MARK_LENGTH},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(self, command, folder, env, log):
        """Like Popen, in a new session, with no input and with all output going to `log`."""
        ours, theirs = socket.socketpair()
        order = {"command": list(map(os.fspath, command)), "folder": str(folder), "env": env}
        with contextlib.suppress(ConnectionError):
            with theirs:
                socket.send_fds(self._socket, [b"."], [theirs.fileno(), log.fileno()])
            ours.sendall(json.dumps(order).encode() + b"\n")
            if pid := _read_line(ours):
                return ForkedProcess(command, int(pid), ours)
        ours.close()
        self._log.seek(0)
        raise RuntimeError(f"the fork server started nothing:\n{self._log.read()}")

    def close(self):
        self.process.kill()
        self.process.wait()
        self._socket.close()
        self._log.close()


class ForkedProcess:
    """As much of Popen as the tests use."""

    def __init__(self, command, pid, waiter):
        self.args, self.pid, self.returncode = command, pid, None
        self._waiter = waiter

    def wait(self, timeout=None):
        if self.returncode is None:
            with selectors.PollSelector() as selector:
                selector.register(self._waiter, selectors.EVENT_READ)
                if not selector.select(timeout):
                    raise subprocess.TimeoutExpired(self.args, timeout)
            with self._waiter:
                self.returncode = int(_read_line(self._waiter))
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _read_line(connection):
    # Unbuffered, so that the next line stays where a selector sees it.
    with connection.makefile("rb", buffering=0) as lines:
        return lines.readline()


def _fork():
    with warnings.catch_warnings():
        # Python warns of any thread. The only ones are OpenBLAS's, which it stops for a fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _serve(orders):
    """Returns only in a process that is to become pytest, with its connection and its log."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(orders, 1, 2)[1]:
        if _fork() == 0:
            orders.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (child := _fork()) == 0:
                return descriptors
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            with contextlib.suppress(ConnectionError):
                os.write(descriptors[0], b"%d\n" % status)
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    # The tests have ended, in whatever way.
    os._exit(0)


def _take_on(command, folder, env):
    """Become what Popen would have started."""
    os.setsid()
    os.chdir(folder)
    # /proc/PID/environ shows the memory that exec filled, which setenv would leave as it was.
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    assert len(env[MARK]) == MARK_LENGTH
    ctypes.memmove(libc.getenv(MARK.encode()), env[MARK].encode(), MARK_LENGTH)
    for name in ("TMPDIR", "PYTHONHASHSEED", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ.pop(name, None)
    os.environ.update(env)
    sys.orig_argv, sys.argv = command, command[2:]
    sys.path.insert(0, os.getcwd())
    # What the imports settled, and a new interpreter would settle anew.
    importlib.invalidate_caches()
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()
    sys.modules["torch"].default_generator.seed()
    numpy_random = importlib.import_module("numpy.random")
    numpy_random.set_bit_generator(numpy_random.MT19937())


def _main(descriptor, *modules):
    del sys.path[0]
    for module in modules:
        importlib.import_module(module)
    sys.stdout.flush()
    # Or each run would spend half its time collecting torch's objects, most of it as it exits.
    gc.freeze()
    connection, log = _serve(socket.socket(fileno=int(descriptor)))
    with socket.socket(fileno=connection) as tests:
        _take_on(**json.loads(_read_line(tests)))
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        # Only now, since the tests may signal this process or look for it at once.
        tests.sendall(b"%d\n" % os.getpid())
    runpy.run_module("pytest", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
