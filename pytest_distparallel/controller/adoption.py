"""All that the controller knows of adopt/. Every pytest run imports this."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_distparallel.controller.dispatch import Dispatcher
    from pytest_distparallel.devices import Selection
    from pytest_distparallel.integrations.timeout import TimeoutGuard
    from pytest_distparallel.protocol.specs import WorkerRecipe


class Adoption:
    """This one adopts nothing. --dist-adopt puts a subclass in the stash."""

    def has_adopted(self, item: pytest.Item) -> bool:
        """Such a test stays in the pytest process, and hands jobs to ranks from there."""
        return False

    def may_adopt_any_test(self) -> bool:
        """As it runs, so that ranks must be ready though no test is known to need them."""
        return False

    def recipe_for_workers(self) -> WorkerRecipe | None:
        return None

    def start(
        self,
        sizes: Mapping[pytest.Item, int],
        dispatcher: Dispatcher,
        selection: Selection,
        timeouts: TimeoutGuard,
        stack: ExitStack,
    ) -> None:
        """Once the controller is up, and until `stack` ends. `sizes` are the adopted tests'."""


ADOPTION: pytest.StashKey[Adoption] = pytest.StashKey()
_NONE = Adoption()


def adoption_of(config: pytest.Config) -> Adoption:
    return config.stash.get(ADOPTION, _NONE)
