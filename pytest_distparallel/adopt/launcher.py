"""Runs the workers of an adopted test on ranks, and puts their verdict into the test's report."""

from __future__ import annotations

import os
import pickle
import re
import resource
import sys
import unittest
from collections.abc import Generator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import pytest

from pytest_distparallel.adopt.job import Job
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.controller import vary
from pytest_distparallel.controller.dispatch import Dispatcher
from pytest_distparallel.controller.plan import plan_for
from pytest_distparallel.controller.reports import add_users_lines, as_text, write_verdict
from pytest_distparallel.controller.work import Attempt
from pytest_distparallel.devices import Selection
from pytest_distparallel.integrations import expecttest
from pytest_distparallel.integrations.timeout import TimeoutGuard
from pytest_distparallel.options import MAX_WORLD_SIZE, Demand, Options
from pytest_distparallel.outcomes import REFUSED_FIELD, UNUSED_FIELD, RunFacts
from pytest_distparallel.rank import variation
from pytest_distparallel.rank.jobs import Work
from pytest_distparallel.verdict.explain.narrator import skip_reason
from pytest_distparallel.verdict.judging import Verdict

_WORKERS_USED_DEVICE: pytest.StashKey[bool] = pytest.StashKey()
_LAUNCHES: pytest.StashKey[int] = pytest.StashKey()
# Native code reads these as a process starts, where we cannot watch it.
_READ_AT_START = re.compile(r"VISIBLE_|^(ATEN_|LD_|MKL_|OMP_|PYTHON|TORCH_DISTRIBUTED_DEBUG|TZ$)")


class RanksFailed(Exception):
    """Raised in the pytest process. The report shows the ranks' verdict in its place."""


class RanksStuck(pytest.fail.Exception):  # type: ignore[name-defined]
    """For a fault of which the test's own harness raises nothing. Catching it changes nothing."""


@dataclass(frozen=True)
class Launch:
    """The workers that a test asks for."""

    size: int
    timeout: float
    # Launches that give the same name share their ranks. Without one, ranks serve only once.
    kept_for: str = ""
    # Whether the first launch of a test has the ranks themselves for seeds.
    seeds_by_rank: bool = False
    variables: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    directory: str = field(default_factory=os.getcwd)


class Launcher:
    """A pytest plugin, registered once the host has started."""

    def __init__(
        self,
        sizes: Mapping[pytest.Item, int],
        dispatcher: Dispatcher,
        selection: Selection,
        options: Options,
        read_in_collection: Set[str],
        timeouts: TimeoutGuard,
    ) -> None:
        self._sizes, self._dispatcher = dict(sizes), dispatcher
        self._selection, self._options = selection, options
        self._read_in_collection = read_in_collection
        self._hosts_variables, self._hosts_limits = dict(os.environ), _limits()
        self.timeouts = timeouts
        self.ran_on_ranks: set[pytest.Item] = set()
        self._snapshots: list[tuple[Any, ...]] = []
        self._raised: tuple[BaseException, Verdict] | None = None
        # Exceptions that are the test's to catch, and a fault that is not.
        self._offered: list[tuple[BaseException, Verdict]] = []
        self._stuck: tuple[BaseException, Verdict] | None = None

    def obstacle(self, launch: Launch, may_skip: bool = True) -> str | None:
        """Why our ranks cannot stand in for these workers, if they cannot."""
        if not isinstance(launch.size, int) or launch.size < 1:
            return f"{launch.size!r} is not a world size"
        if self._dispatcher.pools.new_ranks.environment.machines > 1:
            return "its harness assumes one machine"
        # Beyond the user's own cap, the test is skipped. Beyond the devices, its harness decides.
        most = MAX_WORLD_SIZE if self._options.world_size and may_skip else self._selection.cap
        if launch.size > (most := most or MAX_WORLD_SIZE):
            return f"it needs {launch.size} processes, and only {most} ranks can run here"
        for name in sorted(self._changes(launch)):
            if name in self._read_in_collection or _READ_AT_START.search(name):
                return f"{name} was changed after collection, and is read when a process starts"
        if _limits() != self._hosts_limits:
            return "the umask or a resource limit was changed after collection"
        return None

    def run(
        self, item: pytest.Item, launch: Launch, work: Work, error: type[Exception] = RanksFailed
    ) -> None:
        """Do `work` on every rank. Raises `error` for a failure, or what pytest takes as a skip."""
        __tracebackhide__ = True
        attempt = self.attempt(item, launch, work)
        if attempt.verdict.outcome != "passed":
            self._raise(item, attempt, error)

    def attempt(self, item: pytest.Item, launch: Launch, work: Work) -> Attempt:
        """Do `work` on every rank, and leave it to the caller to act on the verdict."""
        __tracebackhide__ = True
        self._sizes[item] = launch.size
        # Or a launch that forgot to load what the last one saved would draw the same weights.
        earlier = item.stash[_LAUNCHES] = item.stash.get(_LAUNCHES, -1) + 1
        seed = variation.random_seed(earlier, 0) if earlier or not launch.seeds_by_rank else 0
        job = pickle.dumps(Job(work, self._changes(launch), launch.directory, sys.path, seed))
        limits = (launch.timeout, self._options.timeout, self.timeouts.limits.get(item))
        timeout = min(filter(None, limits))
        demand = Demand((launch.size,), init_process_group=False, timeout=timeout)
        # Their harness starts them on one machine, and may rightly take the rank for the device.
        options = replace(self._options, nodes=None)
        plan = plan_for(demand, self._selection, options)
        plan = replace(
            plan,
            kind=replace(
                plan.kind, reset_between_tests=False, is_worker=True, kept_for=launch.kept_for
            ),
            isolate=self._options.isolate or not launch.kept_for,
        )
        # What the test does around its workers cannot be repeated, so they get one variation.
        plan = vary.plans(plan, self._options)[0]
        # A rank's debugger needs the terminal.
        with private_pytest.uncaptured(item.config):
            attempt = self._dispatcher.run_job(item, plan, job)
        for stream, text in attempt.output.items():
            item.add_report_section("call", stream, text)
        if attempt.records:
            self.ran_on_ranks.add(item)
        self._snapshots += expecttest.proposals(attempt.records)
        phases = [phase for record in attempt.records for phase in record.phases]
        if any(phase.when == "call" and UNUSED_FIELD not in phase.extras for phase in phases):
            item.stash[_WORKERS_USED_DEVICE] = True
        is_refused = any(REFUSED_FIELD in phase.extras for phase in phases)
        if is_refused and attempt.verdict.outcome == "skipped":
            self._raise(item, attempt, RanksFailed)
        return attempt

    def raise_for_the_test(self, exception: Exception, verdict: Verdict) -> NoReturn:
        """The test may expect it. If it does not, its report has the verdict too."""
        __tracebackhide__ = True
        self._offered.append((exception, verdict))
        raise exception

    def fail(self, verdict: Verdict) -> NoReturn:
        """Fail the test, whatever it goes on to do."""
        __tracebackhide__ = True
        exception = RanksStuck(headline(verdict))
        self._stuck = self._stuck or (exception, verdict)
        raise exception

    def release(self, kept_for: str) -> None:
        self._dispatcher.pools.dismiss(which=lambda kind: kind.kept_for == kept_for)

    def _changes(self, launch: Launch) -> dict[str, str | None]:
        before, now = self._hosts_variables, launch.variables
        return {
            name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)
        }

    def _raise(self, item: pytest.Item, attempt: Attempt, error: type[Exception]) -> NoReturn:
        __tracebackhide__ = True
        verdict = attempt.verdict
        exception: BaseException
        if verdict.outcome == "skipped":
            # Unlike pytest's own exception, this one is a skip under unittest.expectedFailure too.
            exception = unittest.SkipTest(skip_reason(verdict.longrepr))
        elif verdict.outcome == "xfailed":
            exception = pytest.xfail.Exception(verdict.xfail_reason)
        else:
            kind = _expected_exception(item, attempt) or error
            exception = kind.__new__(kind)
            exception.args = (headline(verdict),)
        self._raised = exception, verdict
        raise exception

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item not in self._sizes:
            return report
        exception, verdict = self._raised or (None, Verdict("passed"))
        if vars(report).pop(REFUSED_FIELD, None) and (
            verdict.fault or self._offered or self._stuck
        ):
            # One worker's exception was a refusal, but the ranks' verdict has more to it.
            assert call.excinfo is not None
            report.outcome, report.longrepr = "failed", item.repr_failure(call.excinfo)
        if verdict.fault and verdict.when == "setup":
            # The ranks never ran the test, so this is not the failure that anyone expected.
            write_verdict(item, report, replace(verdict, outcome="failed"))
        elif verdict.fault and call.excinfo and call.excinfo.value is exception:
            write_verdict(item, report, verdict, keep_outcome=True)
            if item.config.getoption("usepdb", False):
                call.excinfo = None  # The failing rank has had its prompt.
        elif verdict.outcome == "skipped" and isinstance(report.longrepr, tuple):
            path, line, _ = item.reportinfo()
            report.longrepr = (str(path), (line or 0) + 1, report.longrepr[2])
        raised = call.excinfo.value if call.excinfo else None
        if self._stuck:
            exception, verdict = self._stuck
            # Only a marker that covers the fault itself excuses it.
            is_excused = raised is exception and hasattr(report, "wasxfail")
            write_verdict(item, report, replace(verdict, outcome="failed"), keep_outcome=is_excused)
        elif not report.passed and (offered := self._offered_behind(raised)):
            exception, verdict = offered
            _add_verdict(item, call, report, verdict, is_uncaught=raised is exception)
        if _WORKERS_USED_DEVICE in item.stash:
            vars(report).pop(UNUSED_FIELD, None)
        if report.passed and self._snapshots:
            setattr(report, expecttest.REPORT_FIELD, self._snapshots)
        RunFacts(
            self._dispatcher.pools.new_ranks.environment, self._sizes[item], verdict.fault
        ).attach_to(report)
        self._raised, self._offered, self._stuck, self._snapshots = None, [], None, []
        return report

    def _offered_behind(self, error: BaseException | None) -> tuple[BaseException, Verdict] | None:
        seen = []
        while error is not None and error not in seen:
            seen.append(error)
            error = error.__cause__ or error.__context__
        return next((each for each in reversed(self._offered) if each[0] in seen), None)


def _limits() -> list[object]:
    os.umask(mask := os.umask(0o077))
    kinds = (kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_"))
    return [mask, *map(resource.getrlimit, kinds)]


def headline(verdict: Verdict) -> str:
    longrepr = verdict.longrepr
    return str(longrepr["reprcrash"]["message"] if isinstance(longrepr, dict) else longrepr)


def _add_verdict(
    item: pytest.Item,
    call: pytest.CallInfo[None],
    report: pytest.TestReport,
    verdict: Verdict,
    is_uncaught: bool,
) -> None:
    assert call.excinfo is not None
    if not is_uncaught:
        report.sections.append(("The ranks", as_text(item, verdict)))
        return
    # The exception's text only repeats a part of the verdict.
    write_verdict(item, report, verdict, keep_outcome=True)
    add_users_lines(report, call.excinfo)
    if item.config.getoption("usepdb", False):
        call.excinfo = None  # The failing rank has had its prompt.


def _expected_exception(item: pytest.Item, attempt: Attempt) -> type[BaseException] | None:
    """The class in xfail(raises=...) that the ranks raised, so that the marker applies here."""
    raised = {name for record in attempt.records for r in record.failures for name in r.raised}
    for marker in item.iter_markers("xfail"):
        kinds = marker.kwargs.get("raises")
        for kind in kinds if isinstance(kinds, tuple) else (kinds,):
            if isinstance(kind, type) and kind.__name__ in raised:
                return kind
    return None
