"""Takes over pytest's protocol for each distributed test."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.planning import Plan
from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.controller.pools import Pools, is_in_step, is_spoiled, shared_depth
from pytest_distparallel.controller.replay import Attempt, Replay, as_text
from pytest_distparallel.controller.runs import Limits, watch
from pytest_distparallel.integrations.reruns import should_rerun
from pytest_distparallel.internals import of_pytest
from pytest_distparallel.outcomes import Environment, RunFacts
from pytest_distparallel.rank.jobs import leave_job
from pytest_distparallel.settings import Settings
from pytest_distparallel.verdict.activities import Narrator
from pytest_distparallel.verdict.judging import Expectation, Verdict, judge, judge_subtests
from pytest_distparallel.verdict.longrepr import message_of
from pytest_distparallel.wire.keys import key_of
from pytest_distparallel.wire.messages import ExitRequested, Finished, RunTest


class Dispatcher:
    """A pytest plugin, registered once the host has started, so that ranks never have it."""

    def __init__(
        self,
        settings: Settings,
        plans: Mapping[pytest.Item, Plan],
        pools: Pools,
        console: Console,
        narrator: Narrator,
        basetemp: Path,
        check_hosts: Callable[[], Environment],
    ) -> None:
        self._plans, self._pools, self._console = plans, pools, console
        self._narrator, self._basetemp, self._check_hosts = narrator, basetemp, check_hosts
        self._limits = Limits(settings.stall, None, settings.timeout)
        self._marks_on_ranks = {item: len(item.own_markers) for item in plans}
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
        for attempts in itertools.count(1):
            hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            attempt, problem = self._attempt(item, nextitem, plan)
            facts = RunFacts(self._check_hosts(), plan.kind.size)
            replay = Replay(item, attempt, facts, reruns=attempts - 1)
            if self._exit_request or not _wants_rerun(item, attempt, attempts):
                break
            replay.rerun()
            hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        replay.setup_and_call()
        if session.shouldfail or session.shouldstop or self._exit_request:
            nextitem = None
        own_problem, own_output = _leave_own_scopes(item, nextitem)
        problem = self._leave_ranks_scopes(nextitem) or problem or own_problem
        replay.teardown(problem, own_output | self._console.take())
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
            yield
        finally:
            problem = self._leave_ranks_scopes(nextitem)
            for stream, text in self._console.take().items():
                item.add_report_section("teardown", stream, text)
        if problem is not None:
            pytest.fail(as_text(item, problem), pytrace=False)

    def _leave_ranks_scopes(self, nextitem: pytest.Item | None) -> Verdict | None:
        problem = self._pools.leave_scopes(nextitem.listchain() if nextitem else (), self._limits)
        if nextitem not in self._plans:
            problem = self._pools.offer_devices(self._limits) or problem
        return problem

    def run_job(self, item: pytest.Item, plan: Plan, job: bytes) -> Attempt:
        """For a test that is running in this process. The ranks set up none of its fixtures."""
        attempt, _ = self._attempt(item, None, plan, job)
        self._exit_if_requested()
        return attempt

    def release(self, kept_for: str) -> None:
        self._pools.release(kept_for)

    def _attempt(
        self, item: pytest.Item, nextitem: pytest.Item | None, plan: Plan, job: bytes | None = None
    ) -> tuple[Attempt, Verdict | None]:
        """Also returns what went wrong, if anything, in the teardown of ranks that it retired."""
        if refusal := _refusal(item, plan):
            return Attempt(refusal), None
        limits = replace(self._limits, test_timeout=plan.timeout)
        problem = self._pools.reserve_devices(plan, self._limits)
        self._pools.drop_dead()
        self._check_hosts()
        asked = self._console.now()
        pool = self._pools.take(plan, limits, item.nodeid)
        started = self._console.now()
        if not isinstance(pool, Pool):
            return Attempt(pool, output=self._console.take(), start_up=started - asked), problem
        self._order(pool, item, None if plan.isolate else nextitem, limits, job)
        ending, records = watch(pool, limits), pool.records
        elapsed = self._console.now() - started
        if ending.kind == "exit":
            self._exit_request = next(r.exit_request for r in records if r.exit_request)
            if not any(record.failures or record.exited for record in records):
                self._exit_if_requested()
            status = self._exit_request.exit_status
            self._exit_request = replace(self._exit_request, exit_status=status or None)
        expectation = None if job else self._expectation(item)
        must_call = not item.config.getoption("setuponly", False)
        verdict = judge(records, ending, self._narrator, expectation, must_call)
        subtests = judge_subtests(records, expectation)
        # What ranks report once they are being ended says nothing about the test.
        records = [replace(record, results=list(record.results)) for record in records]
        # After an expected failure the run may yet be green, so teardown errors must be heard.
        if not verdict.healthy and not (verdict.outcome == "xfailed" and is_in_step(pool)):
            self._pools.retire(pool)
        elif plan.isolate or not verdict.healthy or is_spoiled(pool):
            problem = self._pools.retire_in_order(pool, limits) or problem
        elif fault := self._pools.backend_fault(pool, limits):
            records[0].finished = replace(records[0].finished or Finished(), spoiled=fault)
            problem = self._pools.retire_in_order(pool, limits) or problem
        output = self._console.take()
        return Attempt(verdict, records, subtests, output, started - asked, elapsed), problem

    def _order(
        self,
        pool: Pool,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        limits: Limits,
        job: bytes | None,
    ) -> None:
        ancestors = item.listchain()[:-1]
        pool.scopes = ancestors[: shared_depth(ancestors, nextitem.listchain() if nextitem else ())]
        name = re.sub(r"\W", "_", item.name)[:30]
        folder = self._basetemp / f"{name}-shared{next(self._attempts)}"
        following = key_of(nextitem) if nextitem else None
        if job:
            leave_job(job, folder)
        depth, deadline = len(pool.scopes), limits.deadline()
        pool.begin(RunTest(key_of(item), following, depth, str(folder), deadline, bool(job)))

    def _expectation(self, item: pytest.Item) -> Expectation | None:
        if item.config.getoption("runxfail", False):
            return None
        # The ranks report a marker whose condition cannot be evaluated.
        with contextlib.suppress(Exception, pytest.fail.Exception):
            if found := of_pytest.expected_failure(item):
                added = item.own_markers[self._marks_on_ranks[item] :]
                known = not any(mark.name == "xfail" for mark in added)
                return Expectation(found.reason, found.strict, found.raises is None, known)
        return None

    def _exit_if_requested(self) -> None:
        if request := self._exit_request:
            pytest.exit(request.reason, request.exit_status)


def _refusal(item: pytest.Item, plan: Plan) -> Verdict | None:
    """The verdict on a test that needs no ranks to get one."""
    reason = None
    # Otherwise skipif is left to the ranks, as its condition may depend on the rank.
    if plan.error or item.get_closest_marker("skip"):
        with contextlib.suppress(Exception, pytest.fail.Exception):
            reason = of_pytest.skip_reason(item)
    if reason is None and plan.error:
        return Verdict.failure(plan.error, "setup")
    reason = plan.skip if reason is None else reason
    if reason is None:
        return None
    path, line, _ = item.reportinfo()
    return Verdict("skipped", "setup", (str(path), (line or 0) + 1, f"Skipped: {reason}"))


def _wants_rerun(item: pytest.Item, attempt: Attempt, attempts: int) -> bool:
    if attempt.verdict.outcome != "failed" or not attempt.records:
        return False
    failures = [r for record in attempt.records for r in record.results if r.outcome == "failed"]
    errors = [f"{''.join(result.raised[:1])}: {message_of(result)}" for result in failures]
    raised = [name for result in failures for name in result.raised]
    return should_rerun(item, attempts, errors or [as_text(item, attempt.verdict)], raised)


def _leave_own_scopes(
    item: pytest.Item, nextitem: pytest.Item | None
) -> tuple[Verdict | None, dict[str, str]]:
    """End the fixtures that ordinary tests set up here, if this test is the last in their scope."""
    scopes = of_pytest.set_up_scopes(item.session)
    if shared_depth(scopes, nextitem.listchain() if nextitem else ()) == len(scopes):
        return None, {}
    capture: Any = item.config.pluginmanager.get_plugin("capturemanager")
    if capture:
        capture.resume_global_capture()
    call = pytest.CallInfo.from_call(
        lambda: of_pytest.leave_scopes(item.session, nextitem),
        "teardown",
        reraise=(KeyboardInterrupt, pytest.exit.Exception),
    )
    output = {}
    if capture:
        capture.suspend_global_capture()
        output = dict(zip(("stdout", "stderr"), capture.read_global_capture(), strict=True))
    problem = None
    if call.excinfo is not None:
        text = call.excinfo.getrepr(style="short", tbfilter=True)
        title = f"a fixture's teardown failed in the pytest process: {call.excinfo.exconly()}"
        problem = Verdict.failure(f"{title}\n{text}", "teardown")
    return problem, {stream: text for stream, text in output.items() if text}
