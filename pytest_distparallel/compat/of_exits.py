"""The patches of `os._exit`, which let a rank leave a stack or a report behind."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NoReturn

import pytest

from pytest_distparallel.compat.private_python import exit_at_once


def _exit_after(
    intervene: Callable[[int], None], leave: Callable[[int], NoReturn]
) -> Callable[[int], NoReturn]:
    def _exit(status: int) -> NoReturn:
        __tracebackhide__ = True
        intervene(status)
        leave(status)

    return _exit


def intercept_exit(last_words: Callable[[int], None]) -> None:
    """From now on, `os._exit(status)` first calls `last_words(status)`."""
    os._exit = _exit_after(last_words, exit_at_once)  # type: ignore[assignment]


@contextlib.contextmanager
def before_sudden_exit(intervene: Callable[[int], None]) -> Iterator[None]:
    """`os._exit(status)` first calls `intervene(status)`, which may raise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "_exit", _exit_after(intervene, os._exit))
        yield
