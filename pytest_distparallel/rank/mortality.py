"""What a rank does differently in a test with `world(may_die=...)`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Collection, Generator

import pytest

from pytest_distparallel.internals import of_exits, of_python, of_torch
from pytest_distparallel.rank.comms.breaking_off import break_off_waits
from pytest_distparallel.rank.comms.describing import describe_group
from pytest_distparallel.rank.comms.ledger import Ledger
from pytest_distparallel.rank.errors import assertion_behind
from pytest_distparallel.rank.link import Link
from pytest_distparallel.wire import lanes


def leave_bereaved_groups(ledger: Ledger, may_die: Collection[int]) -> None:
    """Close the groups in which a death broke a wait, as a survivor's process does when it ends.

    Only a dead rank's neighbours in a ring hear of it. The others wait on for those neighbours.
    """
    before = ledger.broken
    broken = {lanes.group_of(lane) for lane, _ in before or ()}
    groups = {group: describe_group(group) for group in of_torch.live_groups()}
    break_off_waits(
        group
        for group, known in groups.items()
        if known and known.lane in broken and not set(may_die).isdisjoint(known.members)
    )
    # The waits that closed them were not the test's.
    ledger.broken = before


class ExitForReal:
    """A pytest plugin for a rank that may die: an exit is a death, unless it hides a failure."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with of_exits.before_sudden_exit(self._unwind_if_failing):
            return (yield)

    def _unwind_if_failing(self, status: int) -> None:
        __tracebackhide__ = True
        request = SystemExit(status)
        request.__context__ = sys.exc_info()[1]
        is_the_tests = threading.current_thread() is threading.main_thread()
        if is_the_tests and not self._link.is_in_child and assertion_behind(request):
            raise request

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo and call.excinfo.value
        if isinstance(error, SystemExit) and not assertion_behind(error):
            if not isinstance(error.code, int | None):
                print(error.code, file=sys.stderr)
            self._link.flush_output()
            of_python.exit_for(error)
        return (yield)
