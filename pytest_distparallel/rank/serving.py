"""A rank's main loop: join the world, then run each test that the controller names."""

from __future__ import annotations

import contextlib
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_distparallel import devices
from pytest_distparallel.integrations import hypothesis, snapshots
from pytest_distparallel.internals import of_pytest, of_torch
from pytest_distparallel.rank import PLUGIN_NAME, joining
from pytest_distparallel.rank.comms import spinning
from pytest_distparallel.rank.comms.journal import Journal
from pytest_distparallel.rank.comms.ledger import Ledger
from pytest_distparallel.rank.comms.position import FINISHED, Responder
from pytest_distparallel.rank.comms.roll_call import roll_call
from pytest_distparallel.rank.comms.tracking import Tracker
from pytest_distparallel.rank.jobs import do_job
from pytest_distparallel.rank.link import Link
from pytest_distparallel.rank.reporting import Reporter
from pytest_distparallel.rank.reset import Reset
from pytest_distparallel.rank.switches import seed_everything
from pytest_distparallel.wire import messages as m
from pytest_distparallel.wire.keys import key_of
from pytest_distparallel.wire.specs import RankSpec

_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
)
# The controller reruns whole worlds, and a rank measures its own coverage.
_CONTROLLER_PLUGINS = ("rerunfailures", "_cov", "_cov_contexts")


def index_tests(items: Iterable[pytest.Item]) -> dict[str, pytest.Item]:
    return {key_of(item): item for item in items}


def serve(
    session: pytest.Session,
    tests: Mapping[str, pytest.Item],
    spec: RankSpec,
    link: Link,
    save_coverage: Callable[[], None],
) -> NoReturn:
    try:
        rank = Rank(session, tests, spec, link, save_coverage)
    except (Exception, pytest.fail.Exception, pytest.skip.Exception, SystemExit) as error:
        link.send(m.StartFailed(_format_error(error)))
        link.exit()
    # The controller interrupts a rank whose test can no longer pass.
    with contextlib.suppress(KeyboardInterrupt, EOFError):
        link.send(m.Ready())
        rank.obey()
    with contextlib.suppress(BaseException):
        of_pytest.leave_scopes(session, None)
    with contextlib.suppress(BaseException):
        save_coverage()
    link.exit()


def _format_error(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame
        for frame in summary.stack
        if not any(
            part in frame.filename for part in ("/pluggy/", "/_pytest/", "distparallel/rank/")
        )
    ]
    return "".join(summary.format())


class Rank:
    """Also a pytest plugin, through which the fixtures find the world."""

    def __init__(
        self,
        session: pytest.Session,
        tests: Mapping[str, pytest.Item],
        spec: RankSpec,
        link: Link,
        save_coverage: Callable[[], None],
    ) -> None:
        self._session, self._tests, self._link = session, tests, link
        self._save_coverage = save_coverage
        self._ledger = Ledger(Journal(link.descriptors.journal))
        self._responder = Responder(link, self._ledger, spec.asynchronous)
        config = session.config
        _leave_reporting_to_controller(config, Path(spec.basetemp))
        of_torch.mute_call_log()
        self.world = joining.bind_device(spec)
        self.shared_folder = Path()
        self._has_done_job = self._has_failed = False
        self._responder.find_blocked = self._blocked_threads
        self._store = joining.open_store(spec.rank, link.descriptors.store)
        joining.join(config, spec, self.world, self._store)
        self._tracker = Tracker(self._ledger, self.world, spec.asynchronous, spec.runs_in_order)
        self._tracker.install()
        self._asynchronous = spec.asynchronous
        self._reset = None
        if spec.reset_between_tests:
            seed_everything()
            self._reset = Reset(self.world.device)
        self._reporter = Reporter(config, link)
        self._snapshots = snapshots.record_instead_of_writing()
        for plugin in (self._reset, self._reporter, hypothesis.SameExamples(spec.seed)):
            if plugin is not None:
                config.pluginmanager.register(plugin)
        config.pluginmanager.register(self, PLUGIN_NAME)

    def obey(self) -> None:
        while True:
            self._responder.phase = FINISHED
            match self._link.commands.receive():
                case m.RunTest() as order:
                    self._begin("setup", order.timeout)
                    self._run(order)
                case m.LeaveScopes(keep):
                    self._begin("teardown", self._ledger.deadline)
                    self._leave_scopes(keep)
                case m.CheckBackend():
                    self._begin("teardown", self._ledger.deadline)
                    works = roll_call(self.world.device) == self.world.size
                    self._finish(None if works else "the group runs no more calls")
                    continue
                case m.Stop():
                    return
                case _:
                    continue
            self._finish()

    def _blocked_threads(self, candidates: Iterable[int]) -> Iterable[int]:
        told = self._session.config.hook.pytest_distparallel_blocked_threads(world=self.world)
        if told is not None:
            return told
        libraries = devices.DRIVER_LIBRARIES.get(self.world.device.type)
        return spinning.spinning_in(libraries, candidates) if libraries else ()

    def _begin(self, phase: str, deadline: float) -> None:
        self._responder.phase = phase
        self._ledger.begin(deadline)
        self._reporter.begin()

    def _run(self, order: m.RunTest) -> None:
        item = self._tests.get(order.test)
        if item is None:
            self._fail(
                "setup",
                "this rank did not collect the test: "
                "its id must not depend on the rank, on the time or on chance",
            )
            return
        # pytest asks the next test only for its ancestors, so one of them can stand in for it.
        stand_in: Any = item.listchain()[order.shared_scopes - 1] if order.shared_scopes else None
        nextitem = self._tests.get(order.next_test or "", stand_in)
        self.shared_folder = Path(order.shared_folder)
        try:
            if order.is_job:
                self._do_job(item)
            else:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        except pytest.exit.Exception as request:
            self._end_run(request.msg, request.returncode)
        except KeyboardInterrupt:
            self._end_run("KeyboardInterrupt", None)
        except Exception as error:
            self._fail("call", f"a pytest hook raised:\n{_format_error(error)}")

    def _end_run(self, reason: str, status: int | None) -> NoReturn:
        self._link.send(m.ExitRequested(reason, status))
        # Leaving unasked would look like a death, and fail the ranks that wait for this one.
        while not isinstance(self._link.commands.receive(), m.Stop):
            pass
        raise KeyboardInterrupt from None

    def _do_job(self, item: pytest.Item) -> None:
        """The test's fixtures and hooks are running in the pytest process, so none runs here."""

        def work() -> None:
            __tracebackhide__ = True
            do_job(item, self.world, self.shared_folder, is_first=not self._has_done_job)
            self._tracker.drain_device()

        self._responder.phase = "call"
        call = pytest.CallInfo.from_call(work, "call", (KeyboardInterrupt, pytest.exit.Exception))
        self._has_done_job = True
        self._reporter.report_call(item, call)

    def _leave_scopes(self, keep: int) -> None:
        kept = of_pytest.set_up_scopes(self._session)[:keep]
        try:
            of_pytest.leave_scopes(self._session, kept[-1] if kept else None)
            # A device's error is lasting, and has been charged to the test that failed of it.
            if not self._has_failed:
                self._tracker.drain_device()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._fail("teardown", _format_error(error))

    def _fail(self, when: str, text: str) -> None:
        self._reporter.failed = True
        self._link.send(m.PhaseResult(when, "failed", time.time(), 0, text))

    def _finish(self, spoiled: str | None = None) -> None:
        ledger, reporter = self._ledger, self._reporter
        self._tracker.forget()
        self._has_failed |= reporter.failed
        if self._reset and not (spoiled or self._has_failed):
            spoiled = self._reset.put_back()
        transfers = (call.operation.peer is not None for call in ledger.unwaited.values())
        if not self._asynchronous and any(transfers):
            spoiled = "a transfer was never waited for"
        self._save_coverage()
        self._link.flush_output()
        self._responder.phase = FINISHED
        self._link.send(
            m.Finished(
                reporter.passed,
                ledger.tally(*of_torch.group_name_seeds()),
                list(reporter.warnings),
                reporter.properties,
                self._snapshots(),
                spoiled,
                # A backend written in Python refuses unseen, but the suites then say so.
                refused=self._reset is not None and (ledger.refusals > 0 or reporter.unsupported),
            )
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        # Ahead of any plugin that would rerun or fork the test on this rank alone.
        of_pytest.run_protocol(item, nextitem)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._responder.phase = "call"
        yield
        self._tracker.drain_device()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._responder.phase = "teardown"
        yield
        if not self._reporter.failed:
            self._tracker.drain_device()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool:
        from_marker = item.get_closest_marker("timeout") is not None
        self._link.send(m.TimeLimit(settings.timeout, from_marker))
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._responder.phase == "call":
            self._link.send(m.TimeLimit(None))


def _leave_reporting_to_controller(config: pytest.Config, basetemp: Path) -> None:
    manager = config.pluginmanager
    for name in _CONTROLLER_PLUGINS:
        if manager.has_plugin(name):
            manager.unregister(name=name)
    of_pytest.remove_hooks(config, lambda hook, _: hook in _REPORTING_HOOKS)
    of_pytest.redirect_terminal(config, sys.stdout)
    if factory := of_pytest.temp_path_factory(config):
        basetemp.parent.mkdir(parents=True, exist_ok=True)
        of_pytest.move_basetemp(factory, basetemp)
