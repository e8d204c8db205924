"""Where known failures and the report meet pytest.

Every pytest run imports this module, so the rest of the package is imported only on need.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_distparallel.options import Options
    from pytest_distparallel.outcomes import Environment
    from pytest_distparallel.results.known_failures import KnownFailure


_WORKER_OUTPUT = "distparallel_stale"


def register(config: pytest.Config, options: Options, simulated: bool) -> None:
    config.pluginmanager.register(
        KnownFailures(config, list(map(Path, options.known_failures)), options.strict),
        "distparallel-known-failures",
    )
    if options.report:
        from pytest_distparallel.results.report_writer import Recorder

        config.pluginmanager.register(
            Recorder(config, Path(options.report), simulated), "distparallel-report"
        )


class KnownFailures:
    """Marks the tests that the files name, and reports the entries that have gone stale."""

    def __init__(self, config: pytest.Config, files: Sequence[Path], strict: bool) -> None:
        self._config = config
        self._strict = strict
        self._files: dict[Path, list[KnownFailure]] = {}
        self._session: pytest.Session | None = None
        self._uncollected: list[Path] = []
        self._expected: dict[pytest.Item, list[KnownFailure]] | None = None
        self._passed: bool | None = None
        self._stale: set[str] = set()
        self._load(files)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._uncollected.append(collector.path)
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_distparallel_planned(
        self, environment: Environment, world_sizes: Mapping[pytest.Item, int]
    ) -> None:
        for files in self._config.hook.pytest_distparallel_known_failures(config=self._config):
            self._load(map(Path, files))
        self._apply(environment, world_sizes)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if self._expected is None and session.items and not self._config.option.collectonly:
            self._apply(None, {})  # The run has no distributed test, and so no environment.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._passed = None
        result = yield
        if self._passed and self._expected and item in self._expected:
            from pytest_distparallel.results.ids import stable_id

            self._stale.update(
                f"{entry.origin}: {stable_id(item)} now passes" for entry in self._expected[item]
            )
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._passed = False
        elif report.when == "call" and self._passed is None:
            self._passed = True

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._stale.update(getattr(node, "workeroutput", {}).get(_WORKER_OUTPUT, ()))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_WORKER_OUTPUT] = sorted(self._stale)
        elif self._stale and self._strict and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._stale:
            return
        terminalreporter.section("stale known failures", red=self._strict, yellow=not self._strict)
        for line in sorted(self._stale):
            terminalreporter.line(line)
        consequence = " --dist-strict fails the run for them." if self._strict else ""
        terminalreporter.line(f"Remove or narrow these entries.{consequence}")

    def _load(self, files: Iterable[Path]) -> None:
        for path in files:
            from pytest_distparallel.results.files import FileError
            from pytest_distparallel.results.known_failures import load

            try:
                entries = load(path)
            except FileError as error:
                raise pytest.UsageError(f"known failures: {error}") from None
            self._files.setdefault(path.resolve(), entries)

    def _apply(
        self, environment: Environment | None, world_sizes: Mapping[pytest.Item, int]
    ) -> None:
        self._expected = {}
        entries = [e for file in self._files.values() for e in file if e.holds_in(environment)]
        if entries and self._session is not None:
            from pytest_distparallel.results.applying import mark, unmatched

            self._expected = mark(self._session.items, entries, world_sizes)
            self._stale.update(
                f"{entry.origin}: matches no test"
                for entry in unmatched(self._session, entries, self._uncollected)
            )
