"""Keeps gloo's threads from taking the core of the thread that has just woken them.

With more threads than cores, gloo's I/O thread otherwise spins on a lock that the preempted thread
holds. A thread inherits its maker's policy, so only a group's own threads get this one: the test's
thread and its children keep theirs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pytest_distparallel.compat.originals import os


@contextlib.contextmanager
def making_patient_threads() -> Iterator[None]:
    __tracebackhide__ = True
    has_changed = hasattr(os, "SCHED_BATCH") and _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        if has_changed:
            _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _change_policy(expected: int, wanted: int) -> bool:
    """The calling thread's, unless the user has chosen another or the system refuses."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == expected:
            os.sched_setscheduler(0, wanted, os.sched_param(0))
            return True
    return False
