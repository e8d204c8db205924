"""pytest's JUnit writer, whose only public way in is a fixture. Every pytest run imports this."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytest
from _pytest import junitxml
from _pytest.junitxml import xml_key

from pytest_distparallel.compat.private_pytest import remove_hooks


def add_suite_property(config: pytest.Config, name: str, value: object) -> None:
    if writer := config.stash.get(xml_key, None):
        writer.add_global_property(name, value)


def add_test_attribute(item: Any, name: str, value: str) -> None:
    if writer := item.config.stash.get(xml_key, None):
        # pytest 9.2 has an object for a node's id.
        writer.node_reporter(getattr(item, "id", item.nodeid)).add_attribute(name, value)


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
    config.stash[xml_key] = stand_in
    # It would take the stand-in for its own.
    remove_hooks(config, lambda hook, plugin: hook == "pytest_unconfigure" and plugin is junitxml)
