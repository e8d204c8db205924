"""Tells whether a watched process ends well. Calls that a failure leaves unmatched are no finding.

Its watcher is not its parent, and Python shows an exit handler no status. An end that cannot be
told, as by `raise SystemExit`, counts as a failure. So does one that a signal has brought about.
"""

from __future__ import annotations

import dis
import functools
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_python import frame_at, innermost_frames

_EXIT = Patch(Where.WATCHING, "`sys.exit`", "To know whether the process has failed")


@dataclass
class _Signs:
    outermost: FrameType | None = None
    # By the last call of `sys.exit`.
    has_asked_to_succeed: bool = False
    was_signalled: bool = False


_signs = _Signs()


@functools.cache
def watch() -> None:
    """Early, since `sys.exit(main())` looks the function up before `main` runs."""
    stock = sys.exit

    @functools.wraps(stock)
    def exit_(status: Any = None, /) -> NoReturn:
        __tracebackhide__ = True
        if threading.current_thread() is threading.main_thread():
            _signs.has_asked_to_succeed = not is_a_failure(status)
        stock(status)

    _EXIT.set(sys, "exit", exit_)
    _EXIT.undone_by(watch.cache_clear)
    _EXIT.undone_by(let_go)
    if innermost := innermost_frames().get(threading.main_thread().ident or 0):
        *_, (_signs.outermost, _) = traceback.walk_stack(innermost)
    del innermost  # It may be this very frame.


def is_a_failure(status: object) -> bool:
    """For an exit that is being asked for."""
    handlers = (getattr(h, "func", h) for h in map(signal.getsignal, signal.valid_signals()))
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    _signs.was_signalled |= any(f.f_code in codes for f, _ in traceback.walk_stack(frame_at(0)))
    return _signs.was_signalled or status not in (None, 0)


def is_failing() -> bool:
    """As in a `finally`, or in an exit handler."""
    if (error := sys.exc_info()[1]) is not None:
        return is_a_failure(error.code if isinstance(error, SystemExit) else error)
    return is_a_failure(None) or (not threading.main_thread().is_alive() and has_failed())


def has_failed() -> bool:
    """Once the main thread has ended."""
    frame = _signs.outermost
    has_returned = frame and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
    return not has_returned and (hasattr(sys, "last_value") or not _signs.has_asked_to_succeed)


def let_go() -> None:
    """The frame would keep the script's globals from being finalised in their usual order."""
    _signs.outermost = None
