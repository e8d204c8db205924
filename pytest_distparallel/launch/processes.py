"""Forks and new interpreters.

A host is nobody's child, so tests which count, await or kill children never meet it. `time pytest`
therefore leaves out the ranks' processor time.
"""

from __future__ import annotations

import contextlib
import errno
import os
import selectors
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import NoReturn

from pytest_distparallel.compat import private_python
from pytest_distparallel.devices import FORK_SAFE_VARIABLES
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol.codec import encode
from pytest_distparallel.protocol.specs import RankSpec, SpawnRecipe
from pytest_distparallel.rank.link import Descriptors

COLLECTING = "pytest_distparallel.launch.new_interpreter"

_KILL_PATIENCE = 10.0


class HostProcess:
    """A host, known by a pipe. It writes its id there, and at last its exit status.

    The pipe closes with the process, whether or not anything reaps it.
    """

    def __init__(self, owner: str, launch: Callable[[int], int]) -> None:
        """`launch` starts a child that calls `detach` with the descriptor, and returns its id."""
        # What marks the descendants of its ranks.
        self.owner = owner
        # None unless the host has cleared up after itself.
        self.status: int | None = None
        reading, writing = os.pipe()
        self._pipe = open(reading, "rb", buffering=0)  # noqa: SIM115
        try:
            go_between = launch(writing)
        finally:
            os.close(writing)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(go_between, 0)
        self._pid = int(self._pipe.readline() or 0)

    def wait(self, seconds: float | None) -> bool:
        """Whether the host has ended."""
        with selectors.PollSelector() as selector:
            selector.register(self._pipe, selectors.EVENT_READ)
            while selector.select(seconds):
                if not (line := self._pipe.readline()):
                    return True
                self.status = int(line)
        return False

    def end(self, patience: float) -> None:
        if not self.wait(patience):
            lifetime.send_signal(self._pid)
            self.wait(_KILL_PATIENCE)
        self._pipe.close()
        # Orphans fall to pytest itself where it is a container's first process.
        with contextlib.suppress(ChildProcessError):
            if self._pid:
                os.waitpid(self._pid, os.WNOHANG)


def fork(body: Callable[[], int]) -> int:
    """Run `body` in a child that leads a new session and never returns into pytest."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    with warnings.catch_warnings():
        # Python warns of any thread. Those that make a fork unsafe have been looked for.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        os.setsid()
        status = body()
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def detach(descriptor: int, serve: Callable[[], int]) -> NoReturn:
    """End this process, and run `serve` in an orphan that leads a new session."""

    def orphan() -> int:
        os.set_inheritable(descriptor, False)
        pipe = open(descriptor, "wb", buffering=0)  # noqa: SIM115
        os.register_at_fork(after_in_child=pipe.close)
        pipe.write(b"%d\n" % os.getpid())
        status = serve()
        with contextlib.suppress(BrokenPipeError):
            pipe.write(b"%d\n" % status)
        return status

    fork(orphan)
    os._exit(0)


def pid_of(process: subprocess.Popen[bytes]) -> int:
    # We reap by id, so Popen must neither reap the process nor warn that it is still running.
    process.returncode = 0
    return process.pid


def python_command(module: str, import_path: Sequence[str], *arguments: object) -> list[str]:
    """The command that calls `module.main(*arguments)` with our flags and this import path."""
    code = (
        f"import sys; sys.path[:] = {list(map(str, import_path))!r}; "
        f"from {module} import main; main(*{arguments!r})"
    )
    return [sys.executable, *private_python.interpreter_flags(), "-c", code]


def spawn_rank(recipe: SpawnRecipe, spec: RankSpec, theirs: Descriptors, server: int = -1) -> int:
    """With the socket `server`, the rank leaves a fork server behind."""
    descriptors = astuple(theirs)
    leave_orders(recipe, spec, theirs)
    module = module_for(recipe, spec)
    rank = subprocess.Popen(
        python_command(module, recipe.import_path, descriptors, os.getpid(), server),
        cwd=recipe.directory,
        env=variables_for(recipe, spec),
        stdin=subprocess.DEVNULL,
        stdout=theirs.stdout,
        stderr=theirs.stderr,
        pass_fds=[descriptor for descriptor in (*descriptors, server) if descriptor >= 0],
        start_new_session=True,
    )
    return pid_of(rank)


def leave_orders(recipe: SpawnRecipe, spec: RankSpec, theirs: Descriptors) -> None:
    """They wait in the file that will later take the rank's stack dumps."""
    os.ftruncate(theirs.dump, 0)
    with open(theirs.dump, "ab", closefd=False) as orders:
        orders.write(encode(recipe) + encode(spec))


def module_for(recipe: SpawnRecipe, spec: RankSpec) -> str:
    return recipe.workers.module if spec.is_worker and recipe.workers else COLLECTING


def variables_for(recipe: SpawnRecipe, spec: RankSpec) -> dict[str, str]:
    """Those with which a new interpreter starts."""
    variables = {**spec.default_variables, **recipe.environment}
    if spec.hash_seed is not None:
        variables["PYTHONHASHSEED"] = str(spec.hash_seed)
    return FORK_SAFE_VARIABLES | variables if spec.method == "forkserver" else variables


def explain_full_disk(error: OSError) -> str:
    """The text of an error in making a temporary file or folder."""
    # `gettempdir` fails on a full disk, with an error that does not say why.
    folder = str(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")
    if error.errno not in (errno.ENOSPC, errno.EDQUOT) and _has_room(folder):
        return str(error)
    full = os.path.dirname(error.filename or "") or folder
    return f"the disk that holds {full} is full ({error}); free some space, or set TMPDIR"


def _has_room(folder: str) -> bool:
    try:
        return shutil.disk_usage(folder).free > 0
    except OSError:
        return True
