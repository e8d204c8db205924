"""Exceptions that arise on a rank where pytest makes no report of them."""

from __future__ import annotations

import traceback

from pytest_distparallel.wire import messages as m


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
