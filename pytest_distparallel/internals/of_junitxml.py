"""pytest's JUnit writer, whose only public way in is a fixture. Every pytest run imports this."""

from __future__ import annotations

import pytest


def add_suite_property(config: pytest.Config, name: str, value: object) -> None:
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            plugin.add_global_property(name, value)
