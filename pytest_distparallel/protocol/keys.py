"""Names for tests that hold in every process and on every machine."""

from __future__ import annotations

import pytest

_KEY: pytest.StashKey[str] = pytest.StashKey()
_NAMES_SEEN: pytest.StashKey[dict[str, int]] = pytest.StashKey()
_FILES: pytest.StashKey[set[str]] = pytest.StashKey()


def give_key(item: pytest.Item) -> None:
    """At collection, before any plugin has reordered or renamed the tests."""
    # Outside the rootdir, the node ids of different files can be the same.
    inside = str(item.path).startswith(str(item.config.rootpath))
    name = item.nodeid if inside else f"{'/'.join(item.path.parts[-3:])}|{item.nodeid}"
    # So can those of stacked parametrize marks.
    seen = item.config.stash.setdefault(_NAMES_SEEN, {})
    seen[name] = twins = seen.get(name, 0) + 1
    item.config.stash.setdefault(_FILES, set()).add(str(item.path))
    item.stash[_KEY] = name if twins == 1 else f"{name}|{twins}"


def key_of(item: pytest.Item) -> str:
    """Names a test alike in every process and on every machine."""
    if _KEY not in item.stash:
        give_key(item)
    return item.stash[_KEY]


def collected_files(config: pytest.Config) -> list[str]:
    """Those of deselected tests too."""
    return sorted(config.stash.get(_FILES, ()))


FUNCTIONS: pytest.StashKey[dict[str, pytest.Metafunc]] = pytest.StashKey()


def remember_function(metafunc: pytest.Metafunc) -> None:
    metafunc.config.stash.setdefault(FUNCTIONS, {})[function_key(metafunc.definition)] = metafunc


def function_key(node: pytest.Item) -> str:
    """Of the function that a test is a case of."""
    parent = node.parent.nodeid if node.parent else ""
    return f"{node.path}|{parent}|{getattr(node, 'originalname', node.name)}"
