"""A rank in the role of a process that torch.multiprocessing.spawn has started.

Unlike that process it has the CPU affinity and niceness of the run's start, and its parent is the
host. If it `exec`s a program that exits with 0 while other workers run, that counts as a death.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import traceback
import unittest
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel.adopt import spawn_patches
from pytest_distparallel.compat import interception, private_python
from pytest_distparallel.compat.originals import time

if TYPE_CHECKING:
    from pytest_distparallel.rank.jobs import Worker


# About as long as an interpreter with torch takes to exit. Peers can count on that time unawares.
_EXIT_SECONDS = 0.5
_POLL_SECONDS = 0.002


class WorkerExited(Exception):
    """Stands for what pytest would not take as a failure, though it fails torch's worker."""


@dataclass(frozen=True)
class Status:
    """What torch would learn of a worker from its process and its error file."""

    pid: int
    exit_code: int | None = None
    traceback: str | None = None
    ended_at: float = 0

    def write(self, folder: Path, rank: int) -> None:
        (folder / f"{rank}.new").write_bytes(pickle.dumps(self))
        (folder / f"{rank}.new").replace(folder / str(rank))

    @staticmethod
    def read(folder: Path, rank: int) -> Status | None:
        """None for a worker that has not begun."""
        try:
            status: Status = pickle.loads((folder / str(rank)).read_bytes())
        except FileNotFoundError:
            return None
        return status


@dataclass(frozen=True)
class Workers:
    """One call of `spawn`. Calling this on a rank does one worker's part."""

    # The function and its arguments, which must not be loaded before the rank is prepared.
    pickled_call: bytes
    processes: Sequence[Any]
    preparation: Mapping[str, Any]
    # None if the environment sets it.
    threads: int | None
    # For each worker's status.
    folder: Path

    def __call__(self, worker: Worker) -> None:
        __tracebackhide__ = True
        _Worker(self, worker.world.rank).run(worker.shutdown.run_exit_handlers)


class _Worker:
    def __init__(self, workers: Workers, rank: int) -> None:
        self._workers, self._rank = workers, rank
        self._status = Status(os.getpid())
        self._error: BaseException | None = None

    def run(self, run_exit_handlers: Callable[[], None]) -> None:
        __tracebackhide__ = True
        workers = self._workers
        self._prepare()
        call = functools.partial(self._call, *pickle.loads(workers.pickled_call))
        self._status.write(workers.folder, self._rank)
        with interception.before_sudden_exit(self._before_sudden_exit):
            code = spawn_patches.run_as(workers.processes[self._rank], call) & 0xFF
            if os.getpid() != self._status.pid:
                private_python.exit_at_once(code)
            run_exit_handlers()
        self._end(code)
        if code == 0:
            self._disconnect_from_late_peers()
        elif _is_plain_failure(self._error):
            assert self._error is not None
            raise self._error
        else:
            raise WorkerExited(f"the process ended with exit code {code}") from self._error

    def _prepare(self) -> None:
        import torch

        workers = self._workers
        if workers.threads:
            os.environ.pop("OMP_NUM_THREADS", None)
            torch.set_num_threads(workers.threads)
        spawn_patches.become_child(workers.preparation)

    def _call(self, function: Callable[..., object], arguments: Sequence[object]) -> None:
        """multiprocessing turns whatever leaves here into an exit code."""
        __tracebackhide__ = True
        try:
            try:
                function(self._rank, *arguments)
            except KeyboardInterrupt:
                pass
            except Exception as error:
                self._status = replace(self._status, traceback=traceback.format_exc())
                self._error = error
                sys.exit(1)
        except BaseException as error:
            self._error = self._error or error
            raise

    def _end(self, code: int) -> None:
        status = replace(self._status, exit_code=code, ended_at=time.monotonic())
        status.write(self._workers.folder, self._rank)

    def _before_sudden_exit(self, code: int) -> None:
        if code == 0 and os.getpid() == self._status.pid:
            # That is a success, but after any death the controller soon ends the other ranks.
            self._end(0)
            self._disconnect_from_late_peers()
            self._wait_for_peers(float("inf"))

    def _disconnect_from_late_peers(self) -> None:
        """A peer that waits for a worker which has exited gets an error, and may expect it."""
        from pytest_distparallel.comms.recovery import break_off_waits

        with contextlib.suppress(KeyboardInterrupt):
            if not self._wait_for_peers(_EXIT_SECONDS):
                break_off_waits()

    def _wait_for_peers(self, seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, _POLL_SECONDS
        for rank in range(len(self._workers.processes)):
            while not (peer := Status.read(self._workers.folder, rank)) or peer.exit_code is None:
                if time.monotonic() > deadline:
                    return False
                time.sleep(pause)
                pause = min(1.2 * pause, 0.05)
        return True


def _is_plain_failure(error: BaseException | None) -> bool:
    return isinstance(error, Exception) and not isinstance(
        error, unittest.SkipTest | pytest.exit.Exception
    )
