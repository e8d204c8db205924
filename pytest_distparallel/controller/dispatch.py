"""Takes over pytest's protocol for each distributed test: plan, run, judge, retire, report."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_distparallel.comms.trace_files import TraceFolder
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.controller import nodes, vary
from pytest_distparallel.controller.followers import Followers
from pytest_distparallel.controller.other_plugins import LateMarks, OtherPlugins, skipped
from pytest_distparallel.controller.plan import Plan
from pytest_distparallel.controller.pool import Pool, new_run_id
from pytest_distparallel.controller.pools import shared_depth
from pytest_distparallel.controller.reports import Replay, as_text, record_warnings
from pytest_distparallel.controller.schedule import Scheduler
from pytest_distparallel.controller.scopes import Scopes
from pytest_distparallel.controller.work import Attempt, NeverRan, Ran, Work
from pytest_distparallel.integrations.reruns import should_rerun
from pytest_distparallel.options import Options
from pytest_distparallel.outcomes import RunFacts
from pytest_distparallel.protocol.keys import key_of
from pytest_distparallel.protocol.messages import ExitRequested, Expectation, RunTest, Schedule
from pytest_distparallel.rank.jobs import leave_job
from pytest_distparallel.verdict import blame, may_die
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.fate import FAILED
from pytest_distparallel.verdict.judging import Cause, Verdict, judge, with_watched


class Dispatcher:
    """A pytest plugin, registered once the host has started, so that ranks never have it."""

    def __init__(
        self,
        session: pytest.Session,
        options: Options,
        plans: Mapping[pytest.Item, Plan],
        scheduler: Scheduler,
        scopes: Scopes,
        basetemp: Path,
    ) -> None:
        self._options, self._plans, self._basetemp = options, plans, basetemp
        self.scheduler, self.pools, self._scopes = scheduler, scheduler.pools, scopes
        try:
            self._traces = TraceFolder(Path(options.trace)) if options.trace else None
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        self._late_marks = LateMarks(plans)
        self._others = OtherPlugins(session, options)
        self._followers = Followers(session, options, plans, self._late_marks, self._others)
        # A test can be planned more often than it runs, which must not show in its folder's name.
        self._numbers: dict[pytest.Item, int] = {}
        self._runs: Counter[pytest.Item] = Counter()
        self._exit_request: ExitRequested | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if (begun := self.scheduler.begun) and begun.order.test != key_of(item):
            self._abandon_window()
        if item not in self._plans:
            return None

        def following(pool: Pool) -> Iterator[Work]:
            def is_waited_for(test: pytest.Item) -> bool:
                return self.pools.must_leave_scopes(test.listchain(), but=pool)

            for test, after in self._followers.of(item, nextitem, is_waited_for):
                yield self._plan(test, after, self._plans[test], None)

        def attempt(plan: Plan, late: Expectation | None, schedule: Schedule | None) -> Attempt:
            work = self.scheduler.begun or self._plan(item, nextitem, plan, late, schedule=schedule)
            ran = self.scheduler.run(work, following)
            verdict = judge_run(ran, self.pools.narrator)
            if verdict.outcome == "failed" and plan.kind.nodes > 1 and not work.refusal:
                verdict = verdict.with_remark(self._describe_nodes(work, ran))
            return self._retire(item, ran, verdict)

        self._report(item, nextitem, self._repeat(item, attempt))
        self.scheduler.keep_up()
        return True

    def run_job(self, item: pytest.Item, plan: Plan, job: bytes) -> Attempt:
        """For a test that is running in this process, and that pytest will report."""
        watch = self.scheduler.watch
        with watch.shielded() if watch else contextlib.nullcontext():
            ran = self.scheduler.run(self._plan(item, None, plan, None, job))
            attempt = self._retire(item, ran, judge_run(ran, self.pools.narrator))
        self._exit_if_requested()
        return attempt

    def _plan(
        self,
        item: pytest.Item,
        nextitem: pytest.Item | None,
        plan: Plan,
        late: Expectation | None,
        job: bytes | None = None,
        schedule: Schedule | None = None,
    ) -> Work:
        """The order for the ranks, or why the test cannot have them."""
        ancestors = item.listchain()[:-1]
        scopes = ancestors[: shared_depth(ancestors, nextitem.listchain() if nextitem else ())]
        name = re.sub(r"\W", "_", item.name)[:30]
        number = self._numbers.setdefault(item, len(self._numbers) + 1)
        folder = self._basetemp / f"{name}-shared{number}-{self._runs[item]}"
        order = RunTest(
            run=new_run_id(),
            test=key_of(item),
            next_test=key_of(nextitem) if nextitem else None,
            shared_scopes=len(scopes),
            shared_folder=str(folder),
            timeout=self.pools.limits_for(plan).deadline(),
            is_job=bool(job),
            allow=sorted(plan.allow),
            schedule=schedule,
            location=item.location,
        )
        if refusal := _refusal(item, plan):
            return Work(item.nodeid, plan, order, scopes, refusal=refusal)
        if job:
            leave_job(job, folder)
        elif parcels := self._others.parcels_for(item):
            order = replace(order, parcels=parcels)
        must_call = not item.config.getoption("setuponly", False)
        traces = None if plan.kind.checks == "off" else self._traces
        trace = traces.path_for(key_of(item), bool(job)) if traces else None
        next_plan = plan if job else self._plans.get(nextitem) if nextitem else None
        return Work(item.nodeid, plan, order, scopes, late, must_call, trace, next_plan=next_plan)

    def _describe_nodes(self, work: Work, ran: Ran) -> str:
        failed: set[int] = set()
        if not isinstance(ran, NeverRan):
            found = blame.assign(ran.records, work.late, ran.ending)
            failed = {*found.deaths, *(r for r, f in found.unexpected if not found.may_follow(f))}
        kind = work.plan.kind
        return nodes.describe(kind.size, kind.nodes, failed, self.pools.new_ranks.holds_devices)

    def _retire(self, item: pytest.Item, ran: Ran, verdict: Verdict) -> Attempt:
        """Keep or end the ranks, and end the session too if they ask for that or are lost."""
        self._runs[item] += 1
        attempt = self.scheduler.keep_or_retire(ran, verdict)
        if obstacle := self.pools.new_ranks.obstacle:
            item.session.shouldfail = obstacle
            item.session.testsfailed = item.session.testsfailed or 1
        if request := next(filter(None, (r.exit_request for r in attempt.records)), None):
            if not any(record.ended_badly for record in attempt.records):
                pytest.exit(request.reason, request.exit_status)
            self._exit_request = replace(request, exit_status=request.exit_status or None)
        return attempt

    def _repeat(
        self,
        item: pytest.Item,
        attempt: Callable[[Plan, Expectation | None, Schedule | None], Attempt],
    ) -> Replay:
        """Once, unless --dist-vary or pytest-rerunfailures asks for more."""
        plan, hook = self._plans[item], item.ihook

        def each_variation() -> Attempt:
            if isinstance(late := self._late_marks.apply(item), Verdict):
                return Attempt(late)
            return vary.run(
                vary.plans(plan, self._options),
                lambda each, schedule: attempt(each, late, schedule),
                lambda: self._exit_request,
                self.pools.narrator,
            )

        # The test before may have ended in a child process, as under pytest-forked.
        self.pools.leave_scopes(item.listchain())
        reruns = 0
        while True:
            hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            last = self._others.around(item, each_variation)
            facts = RunFacts(self.pools.new_ranks.environment, plan.kind.size)
            replay = Replay(item, last, facts, reruns, self._others.bookkeepers)
            reruns += 1
            if self._exit_request or not _wants_rerun(item, last, reruns):
                return replay
            replay.rerun()
            # Kept ranks would remember the error of a wider fixture.
            self.pools.dismiss(FAILED, lambda kind: replace(kind, variation=None) == plan.kind)
            hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _report(self, item: pytest.Item, nextitem: pytest.Item | None, replay: Replay) -> None:
        heard = self.pools.take_aftermath()
        replay.setup_and_call(heard.reasons)
        if item.session.shouldfail or item.session.shouldstop or self._exit_request:
            nextitem = None
            self._abandon_window()
        in_teardown, output = self._scopes.leave(item, nextitem)
        heard = replace(heard, reasons=()) + in_teardown
        record_warnings(item.config, item.nodeid, heard)
        replay.teardown(heard.errors, heard.reasons, output)
        self._others.after_reports(item, replay.attempt, self._plans[item].kind.size)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        self._exit_if_requested()

    def _abandon_window(self) -> None:
        """No known hook leads here, but a thread or a signal handler can stop a session too."""
        if self.scheduler.begun:
            self.scheduler.abandon_window()
            self.pools.dismiss()

    def _exit_if_requested(self) -> None:
        if request := self._exit_request:
            pytest.exit(request.reason, request.exit_status)


def judge_run(ran: Ran, narrator: Narrator) -> Verdict:
    """The one verdict on an attempt, with what else may help to understand a failure."""
    if isinstance(ran, NeverRan):
        return ran.verdict
    work, records, dead = ran.work, ran.records, ran.run.allowed_deaths
    verdict = judge(records, ran.ending, narrator, work.late, work.must_call)
    if ran.watched.reports:
        verdict = with_watched(verdict, ran.watched, records, work.late)
    if verdict.fault and dead:
        verdict = verdict.with_remark(may_die.tell(dead, records))
    # Another harness's workers have the past that it would give them.
    if verdict.outcome == "failed" and ran.pool.tests and not work.plan.kind.is_worker:
        verdict = verdict.with_remark(narrator.earlier_tests(ran.pool.tests, work.name))
    if verdict.outcome == "failed" and work.trace and work.trace.exists():
        verdict = verdict.with_remark(f"The trace of this test is in {work.trace}")
    return verdict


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
