from __future__ import annotations

import contextlib
import importlib
from types import ModuleType

import pytest

from pytest_distparallel.devices import imports_may_start_a_driver

_PRELOADED = ("auto", "gpt2", "gpt_neox", "llama")


def pytest_collection_finish(session: pytest.Session) -> None:
    """Import transformers once, before ranks are forked, and only if a selected test uses it."""
    used = any("transformers" in getattr(item, "fixturenames", ()) for item in session.items)
    if used and not session.config.option.collectonly and not imports_may_start_a_driver():
        # The tests report a missing or broken installation.
        with contextlib.suppress(Exception):
            for name in _PRELOADED:
                importlib.import_module(f"transformers.models.{name}.modeling_{name}")


@pytest.fixture
def transformers() -> ModuleType:
    reason = "needs the transformers extra: pip install 'pytest-distparallel[transformers]'"
    return pytest.importorskip("transformers", minversion="5", reason=reason)
