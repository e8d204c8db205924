"""torch.multiprocessing.spawn and start_processes, which any ordinary test may turn out to call."""

from __future__ import annotations

import inspect
import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_distparallel import rank
from pytest_distparallel.adopt import spawn_patches
from pytest_distparallel.adopt.collection import launcher_of, leave
from pytest_distparallel.adopt.spawn_patches import Unshareable
from pytest_distparallel.adopt.spawn_worker import Status, Workers
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.originals import threading
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.verdict import blame
from pytest_distparallel.verdict.pairing import has_only_spare_receives, unpaired_lanes

if TYPE_CHECKING:
    from pytest_distparallel.controller.work import Attempt
    from pytest_distparallel.verdict.findings import Breach
    from pytest_distparallel.verdict.records import RankRecord


# torch waits for ever.
_TIMEOUT = 7 * 24 * 3600.0
_ELASTIC_MODULE = "torch.distributed.launcher.api"
_PARAMETERS = {"fn", "args", "nprocs", "join", "daemon", "start_method"}


class Adapter:
    """A pytest plugin."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._pid, self._thread = config, os.getpid(), threading.get_ident()
        self._is_under_torchrun = Torchrun.detect() is not None
        self._item: pytest.Item | None = None
        self._threads = 1
        spawn_patches.divert_start_processes(config, self._start_processes)

    @pytest.hookimpl(optionalhook=True)
    def pytest_distparallel_planned(self) -> None:
        import torch

        # Before any test can have changed it.
        self._threads = torch.get_num_threads()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._item = item
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._item = None

    def _start_processes(self, original: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        try:
            call = inspect.signature(original).bind(*given, **named)
        except TypeError:
            call = None  # torch will word the complaint.
        if call and (reason := self._take_over(call)):
            if self._item:
                leave(self._item, _launcher_behind() or reason)
        elif call:
            return None
        return original(*given, **named)

    def _take_over(self, call: inspect.BoundArguments) -> str | None:
        """Run the workers on ranks, or say why not."""
        __tracebackhide__ = True
        from pytest_distparallel.adopt.launcher import Launch, headline

        if reason := self._obstacle_here() or _obstacle_in(call):
            return reason
        item, arguments = self._item, call.arguments
        assert item is not None
        launcher, launch = launcher_of(item), Launch(arguments["nprocs"], _TIMEOUT)
        # A skip could be caught as the failure that a test expects.
        if reason := launcher.obstacle(launch, may_skip=False):
            return reason
        with tempfile.TemporaryDirectory(prefix="distparallel-spawn-") as folder:
            try:
                workers = self._workers(arguments, Path(folder))
            except Unshareable as error:
                return f"spawn's arguments hold {error}"
            with launcher.timeouts.paused() as seconds:
                attempt = launcher.attempt(
                    item, replace(launch, timeout=seconds or _TIMEOUT), workers
                )
                statuses = [Status.read(workers.folder, r.rank) for r in attempt.records]
                if not any(statuses):
                    cause = headline(attempt.verdict)
                    return f"the ranks did not get to the workers' function ({cause})"
                _conclude(item, attempt, statuses)
        return None

    def _obstacle_here(self) -> str | None:
        manager = self._config.pluginmanager
        if manager.has_plugin(rank.PLUGIN_NAME):
            return "spawn was called on a rank"
        if self._item is None:
            return "it was made outside any test, such as during collection"
        if os.getpid() != self._pid:
            return "spawn was called in a child of the pytest process"
        if threading.get_ident() != self._thread:
            return "spawn was called on another thread than the test's"
        if self._is_under_torchrun or launcher_of(self._item) is None:
            return "spawn was called in a run that has no ranks to lend, as under torchrun"
        if private_pytest.descriptors_are_read(self._config):
            return "the test reads its workers' output"
        return None

    def _workers(self, arguments: Mapping[str, Any], folder: Path) -> Workers:
        return Workers(
            _pickle((arguments["fn"], arguments["args"])),
            [spawn_patches.new_process(arguments["daemon"]) for _ in range(arguments["nprocs"])],
            spawn_patches.preparation(),
            None if "OMP_NUM_THREADS" in os.environ else self._threads,
            folder,
        )


def _launcher_behind() -> str | None:
    """The arguments of such a call are not the test's."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "elastic_launch started its processes" if _ELASTIC_MODULE in modules else None


def _obstacle_in(call: inspect.BoundArguments) -> str | None:
    # Some versions of torch have further parameters.
    for name in call.arguments.keys() - _PARAMETERS:
        return f"spawn was given {name}"
    call.apply_defaults()
    if not call.arguments["join"]:
        return "spawn was given join=False, so the test handles the processes itself"
    if (method := call.arguments["start_method"]) != "spawn":
        return f"its processes are started with start_method={method!r}"
    return None


def _pickle(value: object) -> bytes:
    import torch

    def examine(each: object) -> None:
        if issubclass(type(each), torch.Tensor | torch.UntypedStorage | torch.TypedStorage):
            raise Unshareable("a tensor, which torch shares between the processes")

    try:
        return spawn_patches.pickle_for_child(value, examine)
    except Unshareable:
        raise
    except Exception:
        raise Unshareable("something that cannot be pickled") from None


def _conclude(item: pytest.Item, attempt: Attempt, statuses: list[Status | None]) -> None:
    __tracebackhide__ = True
    from pytest_distparallel.controller.reports import as_text
    from pytest_distparallel.verdict.explain.narrator import Narrator
    from pytest_distparallel.verdict.judging import judge_unmatched

    launcher, records = launcher_of(item), attempt.records
    if attempt.verdict.outcome == "passed":
        return
    if exception := torchs_exception(records, statuses):
        if not is_all_that_went_wrong(records, attempt.ending.breaches):
            launcher.fail(attempt.verdict)
        launcher.raise_for_the_test(exception, attempt.verdict)
    if attempt.ending.breaches or any(code != 0 for code in map(exit_code, records, statuses)):
        launcher.fail(attempt.verdict)
    # To torch, a process that ends itself with status 0 has succeeded.
    counts = {record.rank: record.counts for record in records}
    if "unmatched-call" in attempt.ending.allow or not unpaired_lanes(counts):
        return
    verdict = judge_unmatched(records, Narrator(str(item.config.invocation_params.dir)))
    # A receive that nobody waits for ends with its process, and no data is lost.
    if not has_only_spare_receives(counts):
        launcher.fail(verdict)
    item.warn(pytest.PytestWarning(as_text(item, verdict)))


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
