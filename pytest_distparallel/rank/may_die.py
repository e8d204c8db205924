"""What a rank does differently in a test with `world(may_die=...)`."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Collection, Generator, Iterable
from types import FrameType

import pytest

from pytest_distparallel.comms.describe import describe_group
from pytest_distparallel.comms.ledger import Ledger
from pytest_distparallel.comms.recovery import break_off_waits
from pytest_distparallel.compat import interception, private_pytest, private_python, private_torch
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.stacks import chain_of
from pytest_distparallel.rank.errors import leaves
from pytest_distparallel.rank.report import Reporter
from pytest_distparallel.rank.shutdown import Shutdown


def leave_broken_groups(ledger: Ledger, may_die: Collection[int]) -> None:
    """Close the groups in which a death broke a wait, as a survivor's process does when it ends.

    Only a dead rank's neighbours in a ring hear of it. The others wait on for those neighbours.
    """
    before = ledger.broken
    broken = {lanes.group_of(lane) for lane, _ in before or ()}
    groups = {group: describe_group(group) for group in private_torch.live_groups()}
    break_off_waits(
        group
        for group, known in groups.items()
        if known and known.lane in broken and not set(may_die).isdisjoint(known.members)
    )
    # The waits that closed them were not the test's.
    ledger.broken = before


class ExitForReal:
    """A pytest plugin for a rank that may die: an exit is a death, and hides no failure."""

    def __init__(self, shutdown: Shutdown, reporter: Reporter) -> None:
        self._shutdown, self._link, self._reporter = shutdown, shutdown.link, reporter

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        def last_words(status: int) -> None:
            self._report_failure(item, sys.exc_info()[1], traceback.walk_stack(None))

        with interception.before_sudden_exit(last_words):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo and call.excinfo.value
        if isinstance(error, SystemExit):
            self._report_failure(item, error, traceback.walk_tb(error.__traceback__))
            if not isinstance(error.code, int | None):
                print(error.code, file=sys.stderr)
            self._link.end_if_child(error)
            self._shutdown.run(private_python.status_for(error))
        return (yield)

    def _report_failure(
        self,
        item: pytest.Item,
        in_flight: BaseException | None,
        stack: Iterable[tuple[FrameType, int]],
    ) -> None:
        """Of the exceptions in flight only assertions count: a test may inject any other."""
        errors = (leaf for each in chain_of(in_flight) for leaf in leaves(each))
        assertions = [e for e in errors if isinstance(e, AssertionError | pytest.fail.Exception)]
        caught = private_pytest.unreported_errors(item, (frame for frame, _ in stack))
        failures = [e for e in caught if not isinstance(e, pytest.skip.Exception)] + assertions

        def fail() -> None:
            __tracebackhide__ = True
            raise failures[0]

        if failures and not self._link.is_in_child:
            self._reporter.report_call(item, pytest.CallInfo.from_call(fail, "call"))
