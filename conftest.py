"""What runs from this checkout need. The bundled suites need none of it, and run from the wheel."""

import pytest

pytest_plugins = ["pytester"]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "slow: starts many interpreters that each import torch; only `ci/check --all` runs it",
    )
    config.addinivalue_line(
        "markers", "exhaustive: takes minutes to repeat another test; the matrix has a job for it"
    )
    if not config.pluginmanager.has_plugin("distparallel-sim"):
        raise pytest.UsageError(
            "this checkout's plugin is not installed: run `pip install -e .`, or use ci/suites"
        )
