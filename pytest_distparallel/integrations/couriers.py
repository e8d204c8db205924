"""What a plugin knows in one process, and needs in another. xdist's `workeroutput`, for each test.

A plugin that writes one report for the run cannot finish its session on each rank. What it gathers
there goes to the pytest process with the test's result.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pytest


class Courier:
    """One plugin's. A parcel is anything that JSON holds."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def pack_for_ranks(self, item: pytest.Item) -> Any:
        """In the pytest process. In a window, the tests before this one have not yet run."""

    def before_test(self, item: pytest.Item) -> None:
        """In the pytest process, when the test's turn has come."""

    def unpack_on_rank(self, item: pytest.Item, parcel: Any) -> None:
        """On a rank, before the test."""

    def pack_on_rank(self) -> Any:
        """On a rank, after the test."""

    def unpack(self, item: pytest.Item, parcels: Mapping[int, Any], passed: bool) -> str | None:
        """With those of the ranks that finished. May return a reason to fail a test that passed."""
        return None

    def after_reports(self, item: pytest.Item, all_passed: bool) -> None:
        """In the pytest process. A test can pass although a rank has died."""
