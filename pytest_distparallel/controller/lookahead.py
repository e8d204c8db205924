"""Whether the next test may begin while the last is being reported, and which test follows it.

Reporting a test takes the controller about as long as a small test takes the ranks. pytest-xdist,
pytest-timeout and pytest-rerunfailures have hooks between tests, and so turn this off.
"""

from __future__ import annotations

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.private_pytest import PYTESTS_PACKAGES

# pytest calls these from the end of one test to the start of the next. Another plugin's might stop
# the run, mark the next test, or change what it finds.
_BETWEEN_TESTS = (
    "pytest_runtest_logreport",
    "pytest_report_teststatus",
    "pytest_report_from_serializable",
    "pytest_warning_recorded",
    "pytest_runtest_logfinish",
    "pytest_runtest_protocol",
    "pytest_runtest_logstart",
)
_KNOWN = (*PYTESTS_PACKAGES, "pytest_distparallel")


class Lookahead:
    def __init__(self, session: pytest.Session, has_bookkeepers: bool) -> None:
        self._session, config = session, session.config
        self._places = {item: place for place, item in enumerate(session.items)}
        # Output and prompts must come under the name of their test.
        is_live = config.getoption("capture", "no") in ("no", "tee-sys")
        is_live |= any(config.getoption(name, False) for name in ("usepdb", "trace", "setupshow"))
        self._is_off = is_live or has_bookkeepers or bool(private_pytest.logs_in_use(config))

    def follower_of(self, item: pytest.Item, nextitem: pytest.Item) -> pytest.Item | None:
        """The test after `nextitem`, if that is sure to run next and nothing can tell when."""
        session, place = self._session, self._places.get(item, -1)
        coming = session.items[place : place + 3]
        if self._is_off or len(coming) < 3 or coming[:2] != [item, nextitem]:
            return None
        if session.shouldfail or session.shouldstop or _has_foreign_hooks(session.config):
            return None
        return coming[2]


def _has_foreign_hooks(config: pytest.Config) -> bool:
    hooks = config.hook
    between = [each for name in _BETWEEN_TESTS for each in getattr(hooks, name).get_hookimpls()]
    loops = hooks.pytest_runtestloop.get_hookimpls()
    between += [each for each in loops if not (each.wrapper or each.hookwrapper)]
    modules = (getattr(each.function, "__module__", None) or "" for each in between)
    return any(module.partition(".")[0] not in _KNOWN for module in modules)
