"""From what became of the ranks to what torch.multiprocessing.spawn would have raised."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytest_distparallel.verdict import blame

if TYPE_CHECKING:
    from pytest_distparallel.adopt.spawn_worker import Status
    from pytest_distparallel.verdict.findings import Breach
    from pytest_distparallel.verdict.records import RankRecord


def exit_code(record: RankRecord, status: Status | None) -> int | None:
    """None for a worker that we stopped or lost. Its status may tell of our own interrupt."""
    if status is None:
        return None
    if record.exited:
        return record.exited.status
    return status.exit_code if record.finished or record.failures else None


def is_all_that_went_wrong(records: Sequence[RankRecord], breaches: Sequence[Breach]) -> bool:
    """Of torch's exception, which a test may expect. gloo's answer to a wrong size is to abort."""
    aborted = {r.rank for r in records if r.exited and r.exited.status == -signal.SIGABRT}
    return all(aborted & breach.paired.keys() for breach in breaches)


def torchs_exception(
    records: Sequence[RankRecord], statuses: Sequence[Status | None]
) -> Exception | None:
    """That of the first worker to fail. torch would have ended the others there."""
    from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

    failed = {
        record.rank: (status, code)
        for record, status in zip(records, statuses, strict=True)
        if status and (code := exit_code(record, status))
    }
    if not failed:
        return None
    causes = dict(blame.assign(records, None, None).unexpected)
    deaths = [rank for rank in failed if records[rank].exited]
    if deaths:
        # A death also raises in waits that we cannot see, such as a store's.
        causes = {rank: c for rank, c in causes.items() if "RuntimeError" not in c.raised}
    suspects = [rank for rank in failed if rank in causes] or deaths or list(failed)
    rank = min(suspects, key=lambda rank: failed[rank][0].ended_at)
    status, code = failed[rank]
    if status.traceback is not None:
        title = f"\n\n-- Process {rank} terminated with the following error:\n"
        return ProcessRaisedException(title + status.traceback, rank, status.pid)
    if code > 0:
        text = f"process {rank} terminated with exit code {code}"
        return ProcessExitedException(text, rank, status.pid, code)
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"<Unknown signal {-code}>"
    text = f"process {rank} terminated with signal {name}"
    return ProcessExitedException(text, rank, status.pid, code, name)
