"""Applies what ranks have told their sessions to the run's own."""

from __future__ import annotations

from typing import TypeAlias

import pytest

from pytest_distparallel.compat import of_junitxml
from pytest_distparallel.protocol import messages as m

SessionNews: TypeAlias = m.JUnitRecord | m.StopRequest


class SessionState:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._recorded: set[m.JUnitRecord] = set()

    def hear(self, news: SessionNews) -> None:
        session = self._session
        if isinstance(news, m.StopRequest):
            session.shouldfail = session.shouldfail or news.should_fail or False
            session.shouldstop = session.shouldstop or news.should_stop or False
        elif news not in self._recorded:
            # Ranks that record the same count as one.
            self._recorded.add(news)
            if news.test is None:
                of_junitxml.add_suite_property(session.config, news.name, news.value)
            elif item := next((i for i in session.items if i.nodeid == news.test), None):
                of_junitxml.add_test_attribute(item, news.name, news.value)
