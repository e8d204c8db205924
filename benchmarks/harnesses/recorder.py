"""A pytest plugin, copied beside the tests, that leaves a record of what a process reported.

It acts only once the last test has ended, so it adds nothing to a test under any harness.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import pytest


def pytest_terminal_summary(config: pytest.Config) -> None:
    # Not in pytest_sessionfinish, for which ranks would be spawned.
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    outcomes: dict[str, str] = {}
    durations: dict[str, float] = {}
    for category, reports in sorted(terminal.stats.items()) if terminal else ():
        for report in reports:
            if isinstance(report, pytest.TestReport):
                test = report.nodeid
                # A set-up or teardown that went well has the empty category.
                outcomes[test] = f"{outcomes.get(test, '')} {category}".strip()
                durations[test] = durations.get(test, 0) + report.duration
    sources = [
        getattr(module, "__file__", None)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == "pytest_distparallel"
    ]
    if outcomes:
        record = {
            "outcomes": outcomes,
            "durations": durations,
            "sources": [*filter(None, sources)],
            "plugins": [name for name, plugin in config.pluginmanager.list_name_plugin() if plugin],
        }
        path = Path(config.invocation_params.dir, f"record-{os.getpid()}.json")
        path.write_text(json.dumps(record))
