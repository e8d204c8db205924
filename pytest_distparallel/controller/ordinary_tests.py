"""Fails an ordinary test, in the pytest process, for what the simulated device finds in it."""

from __future__ import annotations

import os
from collections.abc import Generator

import pytest

from pytest_distparallel import rank
from pytest_distparallel.comms.race_reports import RaceReports
from pytest_distparallel.comms.streams import StreamChecks
from pytest_distparallel.options import Options
from pytest_distparallel.protocol.messages import Finding
from pytest_distparallel.verdict.explain.breaches import MOST_BREACHES, text_of
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.rules.checking import breaches
from pytest_distparallel.verdict.rules.evidence import Evidence


class OrdinaryTestChecks:
    """A pytest plugin. A forked rank inherits it, but has a watch of its own."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config, self._allow = config, options.allow
        self._found: list[Finding] = []
        self._reports = RaceReports(self._found.append)
        self._checks = StreamChecks(self._reports.tell, is_strict=options.checks != "default")
        self._checks.install()
        StreamChecks.taken_in = os.getpid()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        return (yield from self._checked(begins=True))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        return (yield from self._checked(settles=True))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        return (yield from self._checked(settles=True))

    def _checked(self, begins: bool = False, settles: bool = False) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if self._config.pluginmanager.has_plugin(rank.PLUGIN_NAME):
            return (yield)
        if begins:
            self._reports.work_began(self._allow)
        self._checks.work_began(self._allow)
        try:
            yield
        except (Exception, pytest.fail.Exception):
            # It may be a consequence, and is shown first.
            self._fail_if_found(settles)
            raise
        self._fail_if_found(settles)

    def _fail_if_found(self, settles: bool) -> None:
        __tracebackhide__ = True
        if settles:
            self._checks.work_ended(is_clean=True)
        found = breaches(Evidence({}, {0: self._found})) if self._found else []
        self._found.clear()
        if found:
            narrator = Narrator(str(self._config.invocation_params.dir), names_ranks=False)
            texts = (text_of(breach, narrator) for breach in found[:MOST_BREACHES])
            pytest.fail("\n\n".join(texts), pytrace=False)
