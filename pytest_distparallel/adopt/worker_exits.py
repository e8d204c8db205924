"""A harness's worker may end by exiting. That is a pass only once its test has returned."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Container

from pytest_distparallel.compat import of_exits


class WorkerExits:
    """A context around the worker's entry point, which calls its test through `run_test`."""

    def __init__(self, skip_codes: Container[int], skip_clean_up: Callable[[], None]) -> None:
        self._skip_codes, self._skip_clean_up = skip_codes, skip_clean_up
        self._worker = os.getpid(), threading.get_ident()
        self._has_returned = False
        self._error: BaseException | None = None
        self._sudden_exit: SystemExit | None = None
        self._patches = contextlib.ExitStack()

    def run_test(self, test: Callable[[], object]) -> object:
        __tracebackhide__ = True
        self._has_returned, self._error = False, None
        try:
            result = test()
        except BaseException as error:
            self._error = error
            raise
        self._has_returned = True
        return result

    def __enter__(self) -> None:
        self._patches.enter_context(of_exits.before_sudden_exit(self._unwind_instead))

    def _unwind_instead(self, status: int) -> None:
        """`os._exit` would leave the rank no time to report. A crash is left to be one."""
        __tracebackhide__ = True
        if (os.getpid(), threading.get_ident()) != self._worker:
            return
        has_ended = self._has_returned or self._error is not None
        if self._sudden_exit or status in self._skip_codes or (status == 0 and has_ended):
            self._sudden_exit = self._sudden_exit or SystemExit(status)
            raise self._sudden_exit

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        __tracebackhide__ = True
        self._patches.close()
        if os.getpid() != self._worker[0]:
            return False
        if self._sudden_exit:
            self._skip_clean_up()
            # The worker would not have lived to see what happened after it.
            error = self._sudden_exit
        if isinstance(error, SystemExit) and error.code in (None, 0):
            if self._has_returned:
                return True
            # As after `finally: sys.exit(0)`.
            error = self._error or error
        if error is not None:
            raise error
        return False
