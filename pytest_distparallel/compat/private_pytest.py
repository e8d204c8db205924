"""Private names of pytest and pluggy."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple, TextIO, cast

import pytest
from _pytest import junitxml, runner, skipping, threadexception, unraisableexception, warnings
from _pytest.junitxml import xml_key
from _pytest.logging import catching_logs
from _pytest.unittest import TestCaseFunction

from pytest_distparallel.compat.patches import Patch, Undo, Where

REPORTING = Patch(
    Where.RANK,
    "pytest's capture, terminal, logs, JUnit writer and base temporary folder; the hooks of "
    "plugins that report",
    "The pytest process reports, and ranks must not share `tmp_path`",
)
_PARAMETERS = Patch(
    Where.RANK,
    "The order of a test's parameters, on a rank that collects for itself",
    "Each id gets the values that it has in the pytest process",
)

# In the serialised form of a subtest's report.
SUBTEST_FIELD = "_subtest.context"
# Fields of a report that are pytest's own business.
PRIVATE_REPORT_FIELDS = ("_id",)
# pytest-cov's plugins, by the names under which they are registered.
COVERAGE_PLUGINS = ("_cov", "_cov_contexts")


def run_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    runner.runtestprotocol(item, nextitem=nextitem)


def set_location(item: pytest.Item, location: Sequence[Any]) -> None:
    """pytest keeps it there, once it has worked it out."""
    vars(item).setdefault("location", tuple(location))


def stop_post_mortems(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin("pdbinvoke"):
        config.pluginmanager.unregister(name="pdbinvoke")


def late_report(item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
    """For a test whose protocol has broken off. Some plugins' hooks fail then, and are left out."""
    # pytest has dropped the test's arguments, and plugins expect a mapping.
    if getattr(item, "funcargs", {}) is None:
        REPORTING.set(item, "funcargs", {})
    try:
        report: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
    except Exception:
        return pytest.TestReport.from_item_and_call(item, call)
    return report


def errors_of_test_case(item: pytest.Item) -> list[pytest.ExceptionInfo[BaseException]]:
    """The very list from which pytest will report what unittest has caught."""
    return getattr(item, "_excinfo", None) or []


def unreported_errors(item: pytest.Item, frames: Iterable[FrameType]) -> list[BaseException]:
    """What pytest has caught and keeps for later, while a test case or its fixtures tear down."""
    errors = [info.value for info in errors_of_test_case(item)]
    for frame in frames:
        module = frame.f_globals.get("__name__")
        if module in ("_pytest.runner", "_pytest.fixtures"):
            errors += frame.f_locals.get("exceptions", ())
            errors += frame.f_locals.get("these_exceptions", ())
        elif module == "unittest.case":  # Python 3.10's tells pytest only after the clean-ups
            held = getattr(frame.f_locals.get("outcome"), "errors", ())
            errors += [info[1] for _, info in held if info]
    return errors


def register_hooks(config: pytest.Config, plugin: object, name: str | None = None) -> None:
    """Without pytest's search of the plugin for fixtures, a tenth of a forked rank's start."""
    super(pytest.PytestPluginManager, config.pluginmanager).register(plugin, name)


def set_up_scopes(session: pytest.Session) -> list[Any]:
    """The collectors whose fixtures are set up in this process, outermost first."""
    return list(session._setupstate.stack)


def leave_scopes(session: pytest.Session, keep: Any) -> None:
    """Tear down all that is set up except the node `keep` and its ancestors."""
    session._setupstate.teardown_exact(keep)


class _WithMarks:
    """An item as it would be with only these marks."""

    def __init__(self, item: pytest.Item, marks: Sequence[pytest.Mark]) -> None:
        self._item, self._marks = item, marks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._item, name)

    def iter_markers(self, name: str) -> list[pytest.Mark]:
        return [mark for mark in self._marks if mark.name == name]


def skip_reason(item: pytest.Item, marks: Sequence[pytest.Mark]) -> str | None:
    skip = skipping.evaluate_skip_marks(cast(Any, _WithMarks(item, marks)))
    return skip.reason if skip else None


class ExpectedFailure(NamedTuple):
    reason: str
    run: bool
    strict: bool
    # The names of the classes in `raises=`. A matcher there names none.
    raises: list[str] | None


def expected_failure(item: pytest.Item, marks: Sequence[pytest.Mark]) -> ExpectedFailure | None:
    if item.config.getoption("runxfail", False):
        return None
    found = skipping.evaluate_xfail_marks(cast(Any, _WithMarks(item, marks)))
    if found is None:
        return None
    kinds = found.raises if isinstance(found.raises, tuple) else (found.raises,)
    names = [kind.__name__ for kind in kinds if isinstance(kind, type)]
    return ExpectedFailure(
        found.reason, found.run, found.strict, None if found.raises is None else names
    )


def filtered_warnings(config: pytest.Config) -> contextlib.AbstractContextManager[None]:
    """Apply the run's filters, and record warnings, as pytest does around a test."""
    return warnings.catch_warnings_for_item(config, config.hook, "runtest", None)


def late_exception_checks(config: pytest.Config) -> list[Callable[[], None]]:
    """Each warns of what threads or finalizers have raised since pytest last looked.

    Before 8.4 pytest hears of these only during a test, and keeps none for later.
    """
    sources = (
        (threadexception, "thread_exceptions", "collect_thread_exception"),
        (unraisableexception, "unraisable_exceptions", "collect_unraisable"),
    )
    return [
        functools.partial(getattr(module, collect), config)
        for module, key, collect in sources
        if hasattr(module, key) and getattr(module, key) in config.stash
    ]


def fixture_definitions(item: pytest.Item, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    """The definitions of a fixture that an item uses, the closest last."""
    info = getattr(item, "_fixtureinfo", None)
    return info.name2fixturedefs.get(name, ()) if info else ()


def is_pytests_own(fixture: pytest.FixtureDef[Any]) -> bool:
    """Not so those that stand for a test class's or a module's own set-up."""
    module = getattr(fixture.func, "__module__", None) or ""
    return module.startswith("_pytest.") and module not in ("_pytest.python", "_pytest.unittest")


def request_of(item: pytest.Function) -> pytest.FixtureRequest:
    return item._request


def temp_path_factory(config: pytest.Config) -> pytest.TempPathFactory | None:
    return getattr(config, "_tmp_path_factory", None)


def move_basetemp(factory: pytest.TempPathFactory, folder: Path) -> None:
    REPORTING.set(factory, "_given_basetemp", folder)
    REPORTING.set(factory, "_basetemp", None)


def remove_hooks(config: pytest.Config, unwanted: Callable[[str, object], bool]) -> None:
    """Drop single hook implementations, leaving their plugins and fixtures registered."""
    for name, caller in vars(config.pluginmanager.hook).items():
        for implementation in caller.get_hookimpls():
            if unwanted(name, implementation.plugin):
                caller._remove_plugin(implementation.plugin)
                REPORTING.undone_by(functools.partial(caller._add_hookimpl, implementation))


def unconfigure(config: pytest.Config) -> None:
    config._ensure_unconfigure()


def uncaptured(config: pytest.Config) -> contextlib.AbstractContextManager[None]:
    """A context in which output reaches the terminal."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()


def redirect_terminal(config: pytest.Config, stream: TextIO, patch: Patch = REPORTING) -> Undo:
    """Point the terminal reporter at another stream."""
    if not config.pluginmanager.has_plugin("terminalreporter"):
        return patch.undone_by(lambda: None)
    return patch.set(config.get_terminal_writer(), "_file", stream)


def terminal_stream(config: pytest.Config) -> TextIO | None:
    has_terminal = config.pluginmanager.has_plugin("terminalreporter")
    return config.get_terminal_writer()._file if has_terminal else None


def abandon_capture(config: pytest.Config) -> None:
    """In a forked process, stop capturing without touching the files shared with the parent."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    if manager is None or manager._global_capturing is None:
        return
    capturing = manager._global_capturing
    for capture, descriptor in ((capturing.out, 1), (capturing.err, 2)):
        # Logging handlers made during collection still write to the capture file.
        with contextlib.suppress(AttributeError, OSError):
            os.dup2(descriptor, capture.tmpfile.fileno(), inheritable=False)
    # The registry keeps them. Closing their files would warn, which -W error makes a failure.
    for name in ("in_", "out", "err"):
        REPORTING.set(capturing, name, None)
    REPORTING.set(config.option, "capture", "no")
    REPORTING.set(manager, "_method", "no")


def is_unexpected_success(excinfo: pytest.ExceptionInfo[BaseException]) -> bool:
    """Whether pytest raised it for a case that passed under unittest's `expectedFailure`."""
    raiser = TestCaseFunction.addUnexpectedSuccess.__code__
    return excinfo.tb is not None and excinfo.tb.tb_frame.f_code is raiser


PYTESTS_PACKAGES = ("_pytest", "pytest", "pluggy")


def is_measuring_coverage(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("_cov")


def is_runners_own(plugin: object) -> bool:
    """Whether pytester or PyCharm passed this plugin, to follow the session."""
    module = inspect.getmodule(plugin if isinstance(plugin, type) else type(plugin))
    file = os.path.basename(getattr(module, "__file__", None) or "")
    return getattr(module, "__name__", "") == "_pytest.pytester" or file == "_jb_pytest_runner.py"


def has_fixtures(plugin: object) -> bool:
    members = (inspect.getattr_static(plugin, name, None) for name in dir(plugin))
    # Before pytest 8.4, and since.
    marks = ("_pytestfixturefunction", "_fixture_function_marker")
    return any(
        inspect.getattr_static(getattr(member, "__func__", member), mark, None) is not None
        for member in members
        for mark in marks
    )


def cases_of(metafunc: pytest.Metafunc) -> Sequence[Any]:
    """What becomes each test's `callspec`."""
    return metafunc._calls


def exchange_ids(metafunc: pytest.Metafunc, sources: Sequence[int]) -> None:
    """Leave each id in its place, and give it the parameters and marks of the case at `sources`."""
    cases = metafunc._calls
    exchanged = [
        dataclasses.replace(cases[source], _idlist=case._idlist)
        for case, source in zip(cases, sources, strict=True)
    ]
    _PARAMETERS.set(metafunc, "_calls", exchanged)


def add_suite_property(config: pytest.Config, name: str, value: object) -> None:
    if writer := config.stash.get(xml_key, None):
        writer.add_global_property(name, value)


def add_test_attribute(item: Any, name: str, value: str) -> None:
    if writer := item.config.stash.get(xml_key, None):
        # pytest 9.2 has an object for a node's id.
        writer.node_reporter(getattr(item, "id", item.nodeid)).add_attribute(name, value)


# The options of pytest and pytest-reportlog that name a file which stays open.
_FILE_OPTIONS = ("debug", "log_file", "report_log")


def files_of_reporters(config: pytest.Config) -> Iterator[int | str]:
    """Those that pytest keeps open, and plugins that no rank runs. Descriptors or paths."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    capturing = capture and capture._global_capturing
    for stream in (capturing.out, capturing.err) if capturing else ():
        with contextlib.suppress(AttributeError, OSError, ValueError):
            yield stream.tmpfile.fileno()
    paths = [config.getoption(name, None) for name in _FILE_OPTIONS]
    if config.pluginmanager.has_plugin("logging"):
        paths.append(config.getini("log_file"))
    yield from (str(config.invocation_params.dir / path) for path in paths if path)
    # pytest-rerunfailures, where xdist is installed.
    if connection := getattr(getattr(config, "failures_db", None), "sock", None):
        yield connection.fileno()


def descriptors_are_read(config: pytest.Config) -> bool:
    """Whether the running test has `capfd` or `capfdbinary`."""
    fixture = getattr(config.pluginmanager.get_plugin("capturemanager"), "_capture_fixture", None)
    return fixture is not None and fixture.captureclass.__name__.startswith("FD")


def divert_records(config: pytest.Config, to: Callable[[str | None, object, object], None]) -> None:
    """`record_testsuite_property` and `record_xml_attribute` then call `to(test, name, value)`."""

    def add_global_property(name: object, value: object) -> None:
        __tracebackhide__ = True
        if not isinstance(name, str):
            raise TypeError(f"name parameter needs to be a string, but {type(name).__name__} given")
        to(None, name, value)

    stand_in: Any = SimpleNamespace(
        # The fixtures warn of any other, and this process may not know whether there is a file.
        family=getattr(config.stash.get(xml_key, None), "family", "legacy"),
        add_global_property=add_global_property,
        node_reporter=lambda test: SimpleNamespace(add_attribute=partial(to, str(test))),
    )
    stash: Any = config.stash
    REPORTING.set_item(stash, xml_key, stand_in)
    # It would take the stand-in for its own.
    remove_hooks(config, lambda hook, plugin: hook == "pytest_unconfigure" and plugin is junitxml)


_FORMATTER = Patch(
    Where.PYTEST,
    "A log handler's formatter, for one record from a rank",
    "The rank has formatted it",
)

TERMINAL, FILE = "cli", "file"
_PHASES = ("setup", "call", "teardown")


def _plugin(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("logging-plugin")


def _handler(config: pytest.Config, log: str) -> Any:
    return getattr(_plugin(config), f"log_{log}_handler")


def logs_in_use(config: pytest.Config) -> list[str]:
    if _plugin(config) is None:
        return []
    is_shown = not isinstance(_handler(config, TERMINAL), logging.NullHandler)
    return [TERMINAL] * is_shown + [FILE] * (_handler(config, FILE).baseFilename != os.devnull)


def divert_log(
    config: pytest.Config, log: str, take: Callable[[str], bool]
) -> contextlib.AbstractContextManager[object]:
    """Offer each formatted record to `take`. It hears records while the result is entered."""
    handler = _handler(config, log)
    emit = handler.emit

    def divert(record: logging.LogRecord) -> None:
        # The handler that captures for the report raises if a record cannot be formatted.
        with contextlib.suppress(Exception):
            if not take(handler.format(record)):
                emit(record)

    REPORTING.set(handler, "emit", divert)
    return catching_logs(handler, level=getattr(_plugin(config), f"log_{log}_level"))


def write_log(config: pytest.Config, log: str, phase: str, text: str) -> None:
    """Add text that is already formatted."""
    handler = _handler(config, log)
    # Ranks are in different phases at one time, and each heading is to appear once.
    if (
        log == TERMINAL
        and phase in _PHASES
        and handler._when not in _PHASES[_PHASES.index(phase) :]
    ):
        handler.set_when(phase)
    with handler.lock, _FORMATTER.set(handler, "formatter", None):
        handler.emit(logging.makeLogRecord({"msg": text}))


def read_cache(config: pytest.Config, key: str) -> Any:
    """Before `config.cache` is there. `Cache.for_config` would act on --cache-clear."""
    if not config.pluginmanager.has_plugin("cacheprovider"):
        return None
    folder = pytest.Cache.cache_dir_from_config(config, _ispytest=True)
    return pytest.Cache(folder, config, _ispytest=True).get(key, None)
