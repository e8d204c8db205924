"""Which collected tests are distributed, and what each asks of its ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from dataclasses import replace

import pytest

from pytest_distparallel import rank
from pytest_distparallel.compat import private_pytest
from pytest_distparallel.controller.adoption import adoption_of
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.options import Demand, MarkerError, Options

SIZE_PARAMETER = "_world_size"


def expand_sizes(metafunc: pytest.Metafunc) -> None:
    """Make one test for each size of `world(2, 4)`."""
    marker = metafunc.definition.get_closest_marker("world")
    if marker is None or len(marker.args) < 2:
        return
    # A bad marker is reported when its test is due, so that the other tests still run.
    with contextlib.suppress(MarkerError):
        sizes = Demand.from_marker(marker).sizes
        metafunc.fixturenames.append(SIZE_PARAMETER)
        ids = [f"world{size}" for size in sizes]
        metafunc.parametrize(SIZE_PARAMETER, sizes, ids=ids, indirect=True)


def uses_world_fixture(item: pytest.Item) -> bool:
    for definition in reversed(private_pytest.fixture_definitions(item, "world")):
        if definition.func.__module__ == "pytest_distparallel.plugin":
            return True
        # A project's own `world` counts only if it builds on ours.
        if "world" not in definition.argnames:
            return False
    return False


def demand_of(item: pytest.Item) -> Demand | None:
    """None for an ordinary test; otherwise at most one size. Raises MarkerError."""
    callspec = getattr(item, "callspec", None)
    on_case = [mark for mark in getattr(callspec, "marks", ()) if mark.name == "world"]
    marker = on_case[-1] if on_case else item.get_closest_marker("world")
    if marker is None:
        return None
    demand = Demand.from_marker(marker)
    labelled = callspec.params.get(SIZE_PARAMETER) if callspec else None
    if len(demand.sizes) > 1 and (on_case or labelled is None):
        raise MarkerError(
            f"the world marker gives the sizes {demand.sizes} where pytest cannot make a test for "
            "each (a unittest.TestCase, a pytest.param, or a mark added late): give one size"
        )
    if labelled is None:
        return demand
    if labelled < demand.min_size or labelled not in (demand.sizes or [labelled]):
        raise MarkerError(
            f"this test is named world{labelled}, and a closer world marker asks for another "
            "size: give sizes in only one of them"
        )
    return replace(demand, sizes=(labelled,))


def is_distributed(item: pytest.Item, options: Options) -> bool:
    return options.all_tests or item.get_closest_marker("world") is not None


def may_use_ranks(item: pytest.Item, options: Options) -> bool:
    return is_distributed(item, options) or adoption_of(item.config).may_adopt_any_test()


def stops_after_collection(session: pytest.Session) -> bool:
    config = session.config
    # An xdist worker runs its tests whatever became of the other files.
    goes_on = config.option.continue_on_collection_errors or hasattr(config, "workerinput")
    return bool(session.testsfailed) and not goes_on


def needs_ranks(session: pytest.Session, options: Options) -> bool:
    if stops_after_collection(session):
        # Under torchrun the other processes must hear of it, or they would wait for this one.
        return Torchrun.detect() is not None
    return any(may_use_ranks(item, options) for item in session.items)


_NOT_TAKEN_OVER = (
    "this distributed test was about to run in the pytest process, not on ranks: another plugin "
    "has taken over its run (try -p no:NAME), or it was marked after collection"
)


class OutsideRank(pytest.fail.Exception):  # type: ignore[name-defined]
    """No xfail marker excuses this."""

    def __init__(self, message: str) -> None:
        super().__init__(message, pytrace=False)


class Guard:
    """A pytest plugin, in every run."""

    def __init__(self, options: Options) -> None:
        self._options = options

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if (
            is_distributed(item, self._options)
            and not adoption_of(item.config).has_adopted(item)
            and not item.config.pluginmanager.has_plugin(rank.PLUGIN_NAME)
        ):
            raise OutsideRank(_NOT_TAKEN_OVER)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and call.excinfo.errisinstance(OutsideRank):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        return report
