"""Looking into exceptions, and wording those of which pytest makes no report."""

from __future__ import annotations

import traceback
from typing import Any, cast

import pytest

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.stacks import chain_of


def start_failure(error: BaseException) -> m.StartFailed:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A store or a group is made by native code, which these modules call.
    module = frames[-1].f_globals.get("__name__", "") if frames else ""
    while_meeting = module.startswith(("torch.distributed.", f"{__package__}."))
    return m.StartFailed(format_error(error), while_meeting and isinstance(error, RuntimeError))


def format_error(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame
        for frame in summary.stack
        if not any(
            part in frame.filename for part in ("/pluggy/", "/_pytest/", "distparallel/rank/")
        )
    ]
    return "".join(summary.format())


def leaves(error: BaseException) -> list[BaseException]:
    """pytest raises a group when several fixtures fail. Python 3.10 has it from a backport."""
    if all(kind.__name__ != "BaseExceptionGroup" for kind in type(error).__mro__):
        return [error]
    return [leaf for inner in cast(Any, error).exceptions for leaf in leaves(inner)]


def assertion_behind(error: BaseException) -> BaseException | None:
    """A failure that was on its way out, as through a `finally`, when `error` took its place.

    Any other exception may have been one that the test was handling.
    """
    seen = chain_of(error)
    failures = [each for each in seen[1:] if type(each) in (AssertionError, pytest.fail.Exception)]
    # One that was raised because a wait broke has that error behind it.
    return failures[-1] if failures and failures[-1] is seen[-1] else None
