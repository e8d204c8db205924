"""Passes on what a test tells its session, which on a rank is only a copy."""

from __future__ import annotations

import pytest

from pytest_distparallel.compat import of_junitxml
from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.values import text_of
from pytest_distparallel.rank.link import Link


class SessionState:
    def __init__(self, session: pytest.Session, link: Link) -> None:
        self._session, self._link = session, link
        self._told = m.StopRequest(None, None)
        of_junitxml.divert_records(session.config, self._record)

    def _record(self, test: str | None, name: object, value: object) -> None:
        self._link.send(m.JUnitRecord(test, text_of(name), text_of(value)))

    def tell_changes(self) -> None:
        session = self._session
        reasons = (
            text_of(why) if why else None for why in (session.shouldfail, session.shouldstop)
        )
        if (request := m.StopRequest(*reasons)) != self._told:
            self._told = request
            self._link.send(request)
