"""pytest-dependency: `depends(request, ...)` on a rank needs the results of earlier tests."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_distparallel.integrations.couriers import Courier


class DependencyResults(Courier):
    def pack_for_ranks(self, item: pytest.Item) -> Any:
        if "request" not in getattr(item, "fixturenames", ()):
            return {}
        return {
            manager.scope: {name: status.results for name, status in manager.results.items()}
            for manager in _managers(item)
        }

    def unpack_on_rank(self, item: pytest.Item, parcel: Any) -> None:
        from pytest_dependency import DependencyItemStatus

        for manager in _managers(item):
            for name, results in parcel.get(manager.scope, {}).items():
                manager.results.setdefault(name, DependencyItemStatus()).results = results


def _managers(item: pytest.Item) -> Iterator[Any]:
    from pytest_dependency import DependencyManager

    manager_of = functools.partial(DependencyManager.getManager, item)
    return filter(None, map(manager_of, DependencyManager.ScopeCls))
