"""syrupy: ranks compare, and the pytest process repeats each comparison with what they serialised.

So syrupy there knows which snapshots are in use, and is alone in writing them.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pytest

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.integrations.couriers import Courier
from pytest_distparallel.wording import fold, name_ranks

_COMPARISON = Patch(
    Where.LIBRARIES, "syrupy's comparison", "The pytest process writes the snapshots"
)


class _Assertion(NamedTuple):
    file: str
    name: str
    extension: str
    # Bytes travel as Latin-1.
    data: str
    is_binary: bool
    is_new: bool


class SyrupyAssertions(Courier):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._session = syrupy_session(config)
        self._noted: list[_Assertion] | None = None

    def before_test(self, item: pytest.Item) -> None:
        # In case the run ends here.
        self._keep_snapshots_of(item)

    def unpack_on_rank(self, item: pytest.Item, parcel: Any) -> None:
        if self._noted is None:
            watch_snapshot_assertions(self._note)
        self._noted = []

    def _note(self, extension: type, result: Any) -> None:
        is_new = result.created or result.updated
        data = result.asserted_data if is_new else result.recalled_data
        if data is not None and self._noted is not None:
            # A class that a fixture defines has no name in the pytest process.
            known = next(kind for kind in extension.__mro__ if "<" not in kind.__qualname__)
            is_binary = isinstance(data, bytes)
            place = result.snapshot_location, result.snapshot_name
            text = data.decode("latin-1") if is_binary else data
            name = f"{known.__module__}:{known.__qualname__}"
            self._noted.append(_Assertion(*place, name, text, is_binary, is_new))

    def pack_on_rank(self) -> Any:
        return self._noted

    def unpack(self, item: pytest.Item, parcels: Mapping[int, Any], passed: bool) -> str | None:
        places: dict[tuple[str, str], dict[int, _Assertion]] = {}
        for rank, parcel in parcels.items() if passed else ():
            for assertion in map(_Assertion._make, parcel):
                places.setdefault((assertion.file, assertion.name), {})[rank] = assertion
        for (_, name), by_rank in places.items():
            if len(texts := fold({rank: each.data for rank, each in by_rank.items()})) > 1:
                rows = [f"  {name_ranks(ranks)}: {text!r:.500}" for text, ranks in texts.items()]
                return "\n".join([f"ranks disagree on the snapshot {name}", *rows])
        for (_, name), by_rank in places.items():
            if not self._repeat(item, max(by_rank.values(), key=lambda each: each.is_new)):
                return (
                    f"syrupy could not write the snapshot {name} from the pytest process: "
                    "is its extension's class defined at the top of a module?"
                )
        return None

    def _repeat(self, item: pytest.Item, made: _Assertion) -> bool:
        from syrupy.assertion import SnapshotAssertion
        from syrupy.location import PyTestLocation

        snapshot: Any = SnapshotAssertion(
            session=self._session,
            extension_class=_verbatim(made.extension),
            test_location=PyTestLocation(item),
            update_snapshots=True,
        )
        data = made.data.encode("latin-1") if made.is_binary else made.data
        snapshot.extension.has_matched = not made.is_new
        return bool(snapshot(name=made) == data)

    def after_reports(self, item: pytest.Item, all_passed: bool) -> None:
        if not all_passed:
            self._keep_snapshots_of(item)

    def _keep_snapshots_of(self, item: pytest.Item) -> None:
        """syrupy spares those that a test did not get to only if the test was skipped."""
        self._session.ran_item(item.nodeid, "skipped")


@functools.cache
def _verbatim(name: str) -> Any:
    """The extension of this name, for data that is serialised and a place that is known."""
    base: Any = pkgutil.resolve_name(name)

    class Verbatim(base):
        has_matched = False

        def serialize(self, data: Any, **_: Any) -> Any:
            return data

        def matches(self, **_: Any) -> bool:
            return self.has_matched

        @classmethod
        def get_location(cls, *, test_location: Any, index: Any) -> str:
            if isinstance(index, _Assertion):
                return index.file
            return str(super().get_location(test_location=test_location, index=index))

        @classmethod
        def get_snapshot_name(cls, *, test_location: Any, index: Any = 0) -> str:
            if isinstance(index, _Assertion):
                return index.name
            return str(super().get_snapshot_name(test_location=test_location, index=index))

    # Under xdist, the main process looks each worker's extensions up by name.
    Verbatim.__module__, Verbatim.__qualname__ = base.__module__, base.__qualname__
    return Verbatim


def syrupy_session(config: pytest.Config) -> Any:
    return getattr(config, "_syrupy", None)


def watch_snapshot_assertions(note: Callable[[type, Any], None]) -> None:
    """Call `note(extension's class, result)` after each, and leave its file unwritten."""
    from syrupy.assertion import SnapshotAssertion

    compare = SnapshotAssertion._assert

    def noted(self: Any, data: Any) -> bool:
        extension = self.extension
        extension.write_immediately = False
        outcome = compare(self, data)
        note(type(extension), self.executions[self.num_executions - 1])
        return outcome

    _COMPARISON.set(SnapshotAssertion, "_assert", noted)
