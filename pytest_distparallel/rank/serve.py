"""A rank's main loop: it runs each test that the controller names, and says how it ended."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import pytest

from pytest_distparallel.comms.describe import describe_group
from pytest_distparallel.comms.probe import FINISHED, STOPPING
from pytest_distparallel.comms.recovery import roll_call
from pytest_distparallel.compat import private_pytest, private_torch
from pytest_distparallel.compat.originals import functools, gc, time
from pytest_distparallel.integrations import session_end
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.keys import key_of
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank import PLUGIN_NAME, join
from pytest_distparallel.rank.errors import assertion_behind, format_error, start_failure
from pytest_distparallel.rank.interrupts import Interruptible, skipped_by, tearing_down
from pytest_distparallel.rank.jobs import Worker, do_job, stand_in_for, take_job
from pytest_distparallel.rank.may_die import leave_broken_groups
from pytest_distparallel.rank.report import plain_times
from pytest_distparallel.rank.scripts import ScriptExits
from pytest_distparallel.rank.set_up import set_up
from pytest_distparallel.rank.shutdown import Shutdown
from pytest_distparallel.rank.tmp_paths import SharedFolders

Word = TypeVar("Word")


def index_tests(items: Iterable[pytest.Item]) -> dict[str, pytest.Item]:
    return {key_of(item): item for item in items}


def serve(
    session: pytest.Session,
    tests: Mapping[str, pytest.Item],
    spec: RankSpec,
    shutdown: Shutdown,
    seeded: Collection[str],
    save_coverage: Callable[[], None],
) -> NoReturn:
    """`seeded` are the random generators that the suite has seeded as it loaded."""
    try:
        rank = Rank(session, tests, spec, shutdown, seeded, save_coverage)
    except (Exception, pytest.fail.Exception, pytest.skip.Exception, SystemExit) as error:
        shutdown.link.send(start_failure(error))
        shutdown.run()
    with contextlib.suppress(EOFError):
        shutdown.link.send(m.Ready())
        rank.obey()
    shutdown.run()


class Rank:
    """Also a pytest plugin, through which the fixtures find the world."""

    def __init__(
        self,
        session: pytest.Session,
        tests: Mapping[str, pytest.Item],
        spec: RankSpec,
        shutdown: Shutdown,
        seeded: Collection[str],
        save_coverage: Callable[[], None],
    ) -> None:
        self._session, self._tests, self._shutdown = session, tests, shutdown
        self._link, self._spec, self._save_coverage = shutdown.link, spec, save_coverage
        self._parts = set_up(session, spec, shutdown, seeded)
        self.world, self.folders = self._parts.world, SharedFolders(spec.node, spec.seed)
        self._has_done_job = self._has_failed = False
        # The last test that this rank began.
        self._item: pytest.Item | None = None
        self._parcels: dict[str, Any] = {}
        private_pytest.register_hooks(session.config, self, PLUGIN_NAME)
        # On a rank that may die, any exit is a death.
        if spec.rank not in spec.may_die:
            private_pytest.register_hooks(session.config, ScriptExits(self._link))
        self._interruptible = Interruptible()

    def obey(self) -> NoReturn:
        while True:
            self._parts.responder.phase = FINISHED
            order = self._link.commands.receive()
            if not isinstance(order, m.Order):
                continue
            self._begin(order)
            if isinstance(order, m.Stop):
                self._stop(order)
            spoiled = request = failure = None
            clean_ups: list[Callable[[], object]] = []
            try:
                with self._interruptible:
                    spoiled = self._do(order)
            except KeyboardInterrupt as interrupt:
                request = m.ExitRequested("KeyboardInterrupt", None)
                failure, clean_ups = assertion_behind(interrupt), skipped_by(interrupt, self._item)
            except pytest.exit.Exception as exit_:
                request = m.ExitRequested(exit_.msg, exit_.returncode)
            # Outside the handlers, or a fixture's error would seem to follow from a broken wait.
            if request:
                self._give_up(request, failure, clean_ups)
            self._finish(spoiled)

    def _do(self, order: m.Order) -> str | None:
        """Returns why the rank is no longer fit for tests, if the work has shown that."""
        match order:
            case m.RunTest():
                self._run(order)
            case m.LeaveScopes(keep=keep, alone=alone):
                self._has_failed |= alone
                self._parts.ledger.refuses_calls |= alone
                self._outside_a_test(functools.partial(self._leave_scopes, keep))
            case m.CheckBackend() if not self._backend_works():
                return "the group runs no more calls"
        return None

    def _backend_works(self) -> bool:
        if self._parts.reset:
            return roll_call(self.world.device) == self.world.size
        # The suite's groups are its own, and there may be none. A device's error is lasting.
        try:
            self._parts.tracker.drain_device()
        except RuntimeError:
            return False
        self._has_failed = False
        return not private_torch.groups_in_a_batch()

    def _begin(self, order: m.Order) -> None:
        parts = self._parts
        is_test = isinstance(order, m.RunTest)
        parts.responder.phase = "setup" if is_test else "teardown"
        parts.ledger.begin(order.timeout if isinstance(order, m.RunTest) else parts.ledger.deadline)
        parts.tracker.begin(order.allow)
        parts.frameworks.begin(order.allow)
        parts.reporter.begin()
        self._parcels = {}
        self._link.run = order.run

    def _run(self, order: m.RunTest) -> None:
        item = stand_in_for(self._session, order) if order.is_job else self._tests.get(order.test)
        if item is None:
            self._fail(
                "setup",
                "this rank did not collect the test: "
                "its id must not depend on the rank, on the time, on chance or on hash order"
                + ", nor on device_count(), which is its node's"
                * (self._spec.variables.get("GROUP_WORLD_SIZE", "1") != "1"),
            )
            return
        # pytest asks the next test only for its ancestors, so one of them can stand in for it.
        stand_in: Any = item.listchain()[order.shared_scopes - 1] if order.shared_scopes else None
        nextitem = self._tests.get(order.next_test or "", stand_in)
        self.folders.begin(order.shared_folder)
        self._item = item
        if not order.is_job:
            private_pytest.set_location(item, order.location)
        if streams := self._parts.seeding.streams:
            streams.begin_test(item)
        self._parts.tracker.begin_test()
        if self._parts.holder:
            self._parts.holder.begin(order, item)
        try:
            if order.is_job:
                self._do_job(item)
            else:
                self._run_protocol(item, nextitem, order.parcels)
        except pytest.exit.Exception:
            raise
        except Exception as error:
            self._fail("call", f"a pytest hook raised:\n{format_error(error)}")

    def _run_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None, parcels: Mapping[str, Any]
    ) -> None:
        for name, courier in self._parts.couriers.items():
            courier.unpack_on_rank(item, parcels.get(name))
        self._parts.reporter.tell_expectation(item)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        self._parcels = {name: each.pack_on_rank() for name, each in self._parts.couriers.items()}

    def _give_up(
        self,
        request: m.ExitRequested,
        failure: BaseException | None,
        clean_ups: list[Callable[[], object]],
    ) -> None:
        """The test ends the run, or the controller has interrupted it. Wider fixtures stay."""
        self._interruptible.shut()
        self._link.end_if_child(KeyboardInterrupt())
        self._has_failed = True
        self._link.send(request)
        # Only the controller can tell whether the ranks have stopped in step.
        if self._await(m.Unwind).alone:
            self._parts.ledger.refuses_calls = True
        self._parts.responder.phase = "teardown"
        if (item := self._item) and item in private_pytest.set_up_scopes(self._session):

            def fail_as_it_was_failing() -> None:
                __tracebackhide__ = True
                if failure:
                    raise failure

            leave = functools.partial(private_pytest.leave_scopes, self._session, item.parent)
            steps: list[Callable[[], Any]] = [fail_as_it_was_failing, *clean_ups, leave]
            for step in steps:
                # Even if nothing is raised: a unittest case's failure comes out with any report.
                call = pytest.CallInfo.from_call(step, "teardown")
                report = private_pytest.late_report(item, call)
                self._parts.reporter.pytest_runtest_logreport(report)

    def _stop(self, order: m.Stop) -> NoReturn:
        """Do what pytest does when a session ends, report what that raises, and end."""
        shutdown = self._shutdown
        self._has_failed = True
        self._parts.ledger.refuses_calls |= order.alone
        self._outside_a_test(functools.partial(self._leave_scopes, 0), gc.collect)
        if not self._has_done_job:
            shutdown.tell_of_overwrites()
        self._link.send(m.Closing("the hooks that end its session"))
        finish = functools.partial(
            session_end.finish, self._session, self._parts.finishing, self.world
        )
        self._outside_a_test(functools.partial(finish, order.status, bool(shutdown.unconfigure)))
        self._parts.responder.phase = STOPPING
        shutdown.join_threads()
        self._outside_a_test()
        self._finish(then="exiting")
        shutdown.run(let_go=functools.partial(self._let_go, order))

    def _let_go(self, order: m.Stop, has_destructors: bool) -> bool:
        """Returns whether they may run. They would wait for a device that is stuck."""
        self._save_coverage()
        if may_run := has_destructors and not (order.alone and self._spec.asynchronous):
            self._link.send(m.Closing("the closing of its process groups"))
            join.leave(is_in_step=not order.alone)
        self._link.send(m.Closing("native destructors", has_let_go=True))
        if self.world.rank == 0 and self.world.size > 1:
            self._await(m.Release)
        if may_run:
            self._parts.responder.stop()
        return may_run

    def _await(self, kind: type[Word]) -> Word:
        while not isinstance(word := self._link.commands.receive(), kind):
            pass
        return word

    def _outside_a_test(self, *steps: Callable[[], object]) -> None:
        """Any exception counts as one in the teardown of the last test, without its markers."""
        config = self._session.config
        # A harness's own workers only print what their threads and finalizers raise.
        checks = [] if self._has_done_job else private_pytest.late_exception_checks(config)
        with private_pytest.filtered_warnings(config):
            for step in (*steps, *checks):
                call = pytest.CallInfo.from_call(step, "teardown", KeyboardInterrupt)
                self._link.end_if_child(call.excinfo and call.excinfo.value)
                if call.excinfo and self._item:
                    self._parts.reporter.report_call(self._item, call)

    def _do_job(self, item: pytest.Item) -> None:
        """The test's fixtures and hooks are running in the pytest process, so none runs here."""

        def work() -> None:
            __tracebackhide__ = True
            folder = self.folders.of_the_test
            is_new, seed = not self._has_done_job, self._parts.seeding.seed_anew
            do_job(take_job(folder), Worker(self.world, folder, self._shutdown, is_new, seed))
            self._parts.tracker.drain_device()

        self._parts.responder.phase = "call"
        call = pytest.CallInfo.from_call(work, "call", (KeyboardInterrupt, pytest.exit.Exception))
        self._has_done_job = True
        self._parts.reporter.report_call(item, call)

    def _leave_scopes(self, keep: int) -> None:
        __tracebackhide__ = True
        kept = private_pytest.set_up_scopes(self._session)[:keep]
        with tearing_down():
            private_pytest.leave_scopes(self._session, kept[-1] if kept else None)
        # A device's error is lasting, and has been charged to the test that failed of it.
        if not self._has_failed:
            self._parts.tracker.drain_device()

    def _fail(self, when: str, text: str) -> None:
        self._parts.reporter.failed = True
        self._link.send(m.PhaseResult(when, "failed", time.time(), 0, text))

    def _finish(self, spoiled: str | None = None, then: str = FINISHED) -> None:
        parts = self._parts
        ledger, reporter = parts.ledger, parts.reporter
        parts.tracker.finish(not (reporter.failed or reporter.skipped or ledger.refuses_calls))
        self._has_failed |= reporter.failed
        if self._spec.may_die:
            leave_broken_groups(ledger, self._spec.may_die)
        for each in (parts.reset, parts.seeding.streams):
            if each and not (spoiled or self._has_failed):
                spoiled = each.put_back()
        transfers = (call.operation.peer is not None for call in ledger.unwaited.values())
        if parts.reset and not self._spec.asynchronous and any(transfers):
            spoiled = "a transfer was never waited for"
        tally = ledger.tally(*private_torch.group_name_seeds())
        if not parts.reset:
            # Ranks that stay out of a group hold fewer, which only our own groups would mind.
            tally = replace(tally, step=private_torch.group_name_seeds()[:1])
        self._save_coverage()
        self._link.flush_output()
        parts.session_state.tell_changes()
        parts.responder.phase = then
        times = plain_times(reporter.passed)
        self._link.send(
            m.Finished(
                () if times else reporter.passed,
                tally,
                list(reporter.warnings),
                reporter.properties,
                parts.snapshots(),
                spoiled or parts.responder.failure,
                # A backend written in Python refuses unseen, but the suites then say so.
                refused=parts.reset is not None and (ledger.refusals > 0 or reporter.unsupported),
                groups=_lanes_of_groups() if reporter.failed else None,
                journal=ledger.journal.unsent(),
                needs_journal=ledger.needs_journal,
                parcels=self._parcels,
                times=times,
            )
        )
        with ledger.lock:
            ledger.journal.forget()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        # Ahead of any plugin that would rerun or fork the test on this rank alone.
        private_pytest.run_protocol(item, nextitem)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._parts.responder.phase = "call"
        # A fixture may have added a marker.
        self._parts.reporter.tell_expectation(item)
        with self._parts.frameworks.despite_handlers():
            yield
        self._parts.tracker.drain_device()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._parts.responder.phase = "teardown"
        with tearing_down():
            yield
        if not (self._parts.reporter.failed or self._parts.ledger.refuses_calls):
            self._parts.frameworks.raise_failure()
            self._parts.tracker.drain_device()
        self._parts.tracker.catch_up()


def _lanes_of_groups() -> list[str]:
    return [group.lane for group in map(describe_group, private_torch.live_groups()) if group]
