"""Takes over pytest's protocol for each distributed test."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Generator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.originals import os
from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.lookahead import Lookahead
from pytest_distparallel.controller.new_ranks import NewRanks
from pytest_distparallel.controller.other_plugins import LateMarks, OtherPlugins, skipped
from pytest_distparallel.controller.plan import Plan, varied
from pytest_distparallel.controller.pool import new_run_id
from pytest_distparallel.controller.reports import Replay, amend_teardown, as_text, settle
from pytest_distparallel.controller.schedule import Attempt, Scheduler, Work, shared_depth
from pytest_distparallel.controller.trace import TraceFolder
from pytest_distparallel.integrations.reruns import should_rerun
from pytest_distparallel.options import Options
from pytest_distparallel.outcomes import RunFacts
from pytest_distparallel.protocol.keys import key_of
from pytest_distparallel.protocol.messages import ExitRequested, Expectation, RunTest
from pytest_distparallel.rank.jobs import leave_job
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.fate import FAILED
from pytest_distparallel.verdict.judging import Cause, Verdict
from pytest_distparallel.verdict.records import warnings_of
from pytest_distparallel.verdict.waiting import Limits

# For an ordinary test. They are not its doing, so a rerun of it must not clear them.
_ERRORS = pytest.StashKey[list[Verdict]]()


class Dispatcher:
    """A pytest plugin, registered once the host has started, so that ranks never have it."""

    def __init__(
        self,
        session: pytest.Session,
        options: Options,
        limits: Limits,
        plans: Mapping[pytest.Item, Plan],
        scheduler: Scheduler,
        new_ranks: NewRanks,
        console: Console,
        basetemp: Path,
    ) -> None:
        self._limits, self._plans = limits, plans
        self._scheduler, self._new_ranks, self._console = scheduler, new_ranks, console
        self._basetemp, self._pid = basetemp, os.getpid()
        self._options = options
        self._traces = options.trace and TraceFolder(options.trace)
        self._late_marks = LateMarks(plans)
        self._others = OtherPlugins(session.config, options)
        self._lookahead = Lookahead(session, bool(self._others.bookkeepers.plugins))
        self._ahead: Work | None = None
        self._attempts = itertools.count(1)
        self._exit_request: ExitRequested | None = None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        # Its alarm would break the controller. The ranks pass its value on as the deadline.
        return True if item in self._plans else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Any:
        plan = self._plans.get(item)
        if plan is None:
            return None
        hook, session = item.ihook, item.session
        # The test before may have ended in a child process, as under pytest-forked.
        self._scheduler.leave_scopes(item.listchain())
        for attempts in itertools.count(1):
            hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            attempt = self._others.around(
                item, lambda: self._attempt_variations(item, nextitem, plan)
            )
            facts = RunFacts(self._new_ranks.environment, plan.kind.size)
            replay = Replay(item, attempt, facts, attempts - 1, self._others.bookkeepers)
            if self._exit_request or not _wants_rerun(item, attempt, attempts):
                break
            replay.rerun()
            # Kept ranks would remember the error of a wider fixture.
            self._scheduler.dismiss(FAILED, lambda kind: replace(kind, variation=None) == plan.kind)
            hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        if nextitem and attempt.verdict.outcome == "passed" and not self._exit_request:
            self._send_ahead(item, nextitem, plan)
        heard = self._scheduler.take_aftermath()
        replay.setup_and_call(heard.reasons)
        if session.shouldfail or session.shouldstop or self._exit_request:
            nextitem = None
        own_errors, own_output = _leave_own_scopes(item, nextitem)
        self._leave_ranks_scopes(nextitem)
        heard = replace(heard, reasons=()) + self._scheduler.take_aftermath() + own_errors
        errors = settle(item.config, item.nodeid, heard)
        replay.teardown(errors, heard.reasons, own_output | self._console.take())
        self._others.after_reports(item, attempt, plan.kind.size)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        self._exit_if_requested()
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        """After an ordinary test, the ranks too leave the scopes that it was the last of."""
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            if os.getpid() == self._pid:
                if item.config.pluginmanager.has_plugin("timeout"):
                    # The ranks have a deadline of their own.
                    item.config.hook.pytest_timeout_cancel_timer(item=item)
                self._leave_ranks_scopes(nextitem)
                for stream, text in self._console.take().items():
                    item.add_report_section("teardown", stream, text)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # An exception in the teardown would hide the test's own, and fall under its xfail.
        report = yield
        if report.when == "teardown":
            heard = self._scheduler.take_aftermath()
            if errors := settle(item.config, item.nodeid, heard):
                item.stash.setdefault(_ERRORS, []).extend(errors)
            amend_teardown(item, report, item.stash.get(_ERRORS, []), heard.reasons)
        return report

    def _send_ahead(self, item: pytest.Item, nextitem: pytest.Item, plan: Plan) -> None:
        """After a pass, which stops no run: have the same ranks begin the next test at once."""
        is_same = self._plans.get(nextitem) == plan and not self._options.vary
        if not is_same or _must_leave_own_scopes(item, nextitem):
            return
        follower = self._lookahead.follower_of(item, nextitem)
        if follower and self._late_marks.apply(nextitem) is None:
            work = self._work(nextitem, follower, plan, None, None)
            self._ahead = work if self._scheduler.send_ahead(work, nextitem.listchain()) else None

    def _leave_ranks_scopes(self, nextitem: pytest.Item | None) -> None:
        self._scheduler.leave_scopes(nextitem.listchain() if nextitem else ())
        if nextitem is None:
            # Now, while there is still a report to tell of how they end.
            self._scheduler.dismiss()
        if nextitem not in self._plans:
            self._scheduler.offer_devices()

    def run_job(self, item: pytest.Item, plan: Plan, job: bytes) -> Attempt:
        """For a test that is running in this process. The ranks set up none of its fixtures."""
        # What the test does around its workers cannot be repeated, so they get one variation.
        attempt = self._attempt(item, None, varied(plan, self._options)[0], None, job)
        self._exit_if_requested()
        return attempt

    def release(self, kept_for: str) -> None:
        self._scheduler.dismiss(which=lambda kind: kind.kept_for == kept_for)

    def _attempt_variations(
        self, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan
    ) -> Attempt:
        """The first that fails, as expected or not. Else one that ran, if any did."""
        if isinstance(late := self._late_marks.apply(item), Verdict):
            return Attempt(late)
        plans, attempts = varied(plan, self._options), []
        for number, each in enumerate(plans, 1):
            attempts.append(attempt := self._attempt(item, nextitem, each, late))
            verdict, seed = attempt.verdict, each.kind.variation
            if seed is None or not attempt.records:
                break
            if verdict.fault:
                remark = (
                    f"This was variation {number} of {len(plans)}: --dist-seed={seed} repeats it."
                )
                attempt = replace(attempt, verdict=verdict.with_remark(remark))
            if verdict.fault or self._exit_request:
                break
        else:
            attempt = min(reversed(attempts), key=lambda each: each.verdict.outcome == "skipped")
        warned = [warning for each in attempts for warning in warnings_of(each.records)]
        return replace(attempt, more_warnings=warned) if warned else attempt

    def _attempt(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        plan: Plan,
        late: Expectation | None,
        job: bytes | None = None,
    ) -> Attempt:
        if refusal := _refusal(item, plan):
            return Attempt(refusal)
        ahead, self._ahead = self._ahead, None
        attempt = self._scheduler.run(ahead or self._work(item, nextitem, plan, late, job))
        if obstacle := self._new_ranks.obstacle:
            item.session.shouldfail = obstacle
            item.session.testsfailed = item.session.testsfailed or 1
        if request := next(filter(None, (r.exit_request for r in attempt.records)), None):
            if not any(record.ended_badly for record in attempt.records):
                pytest.exit(request.reason, request.exit_status)
            self._exit_request = replace(request, exit_status=request.exit_status or None)
        return attempt

    def _work(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        plan: Plan,
        late: Expectation | None,
        job: bytes | None,
    ) -> Work:
        ancestors = item.listchain()[:-1]
        scopes = ancestors[: shared_depth(ancestors, nextitem.listchain() if nextitem else ())]
        name = re.sub(r"\W", "_", item.name)[:30]
        folder = self._basetemp / f"{name}-shared{next(self._attempts)}"
        if job:
            leave_job(job, folder)
        order = RunTest(
            run=new_run_id(),
            test=key_of(item),
            next_test=key_of(nextitem) if nextitem else None,
            shared_scopes=len(scopes),
            shared_folder=str(folder),
            timeout=replace(self._limits, test_timeout=plan.timeout).deadline(),
            is_job=bool(job),
            parcels={} if job else self._others.parcels_for(item),
            allow=sorted(plan.allow),
        )
        must_call = not item.config.getoption("setuponly", False)
        traces = None if plan.kind.checks == "off" else self._traces
        trace = traces.path_for(key_of(item), bool(job)) if traces else None
        return Work(item.nodeid, plan, order, scopes, late, must_call, trace)

    def _exit_if_requested(self) -> None:
        if request := self._exit_request:
            pytest.exit(request.reason, request.exit_status)


def _refusal(item: pytest.Item, plan: Plan) -> Verdict | None:
    """The verdict on a test that cannot have the ranks that it asks for."""
    if plan.error:
        with contextlib.suppress(Exception, pytest.fail.Exception):
            if (reason := private_pytest.skip_reason(item, list(item.iter_markers()))) is not None:
                return skipped(item, reason)
        return Verdict.failure(plan.error, "setup")
    return None if plan.skip is None else skipped(item, plan.skip)


def _wants_rerun(item: pytest.Item, attempt: Attempt, attempts: int) -> bool:
    if attempt.verdict.outcome != "failed" or not attempt.records:
        return False
    causes = attempt.verdict.causes or [Cause(as_text(item, attempt.verdict))]
    return should_rerun(item, attempts, causes)


def _must_leave_own_scopes(item: pytest.Item, nextitem: pytest.Item | None) -> bool:
    scopes = private_pytest.set_up_scopes(item.session)
    return shared_depth(scopes, nextitem.listchain() if nextitem else ()) < len(scopes)


def _leave_own_scopes(
    item: pytest.Item, nextitem: pytest.Item | None
) -> tuple[Aftermath, dict[str, str]]:
    """End the fixtures that ordinary tests set up here, if this test is the last in their scope."""
    if not _must_leave_own_scopes(item, nextitem):
        return Aftermath(), {}
    capture: Any = item.config.pluginmanager.get_plugin("capturemanager")
    if capture:
        capture.resume_global_capture()
    call = pytest.CallInfo.from_call(
        lambda: private_pytest.leave_scopes(item.session, nextitem),
        "teardown",
        reraise=(KeyboardInterrupt, pytest.exit.Exception),
    )
    output = {}
    if capture:
        capture.suspend_global_capture()
        output = dict(zip(("stdout", "stderr"), capture.read_global_capture(), strict=True))
    heard = Aftermath()
    if call.excinfo is not None:
        text = call.excinfo.getrepr(style="short", tbfilter=True)
        title = f"a fixture's teardown failed in the pytest process: {call.excinfo.exconly()}"
        heard = Aftermath((Verdict.failure(f"{title}\n{text}", "teardown"),))
    return heard, {stream: text for stream, text in output.items() if text}
