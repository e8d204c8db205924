"""Notes what importing the tests does that a fork would get wrong."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING

import pytest

from pytest_distparallel.internals import of_start_up
from pytest_distparallel.rank import open_files
from pytest_distparallel.wire import rank_variables

if TYPE_CHECKING:
    from pytest_distparallel.rank.reimport.history import ImportHistory

RANK_VARIABLES = rank_variables.PLACE | {"MASTER_ADDR", "MASTER_PORT"}
# They read those variables only when asked to, or never keep the answer.
TRUSTED_PACKAGES = ("torch", "pytest_distparallel")

# The variable, the file and the line.
Read = tuple[str, str, int]


class ImportWatch:
    """Forked ranks would inherit one answer to a read of `RANK`, no threads, and shared files."""

    def __init__(self) -> None:
        self.first_read: Read | None = None
        # Those whose values stay with what read them, even in an adopted worker.
        self.other_names: set[str] = set()
        self.has_read_master = False
        # What they read went unseen.
        self.earlier_modules = tuple(sys.modules)
        self._from_conftests: set[object] = set()
        self.imports_begin()
        self._history: ImportHistory | None = None
        self._stop = of_start_up.watch_variable_reads(self._note)

    def keep_history(self, config: pytest.Config) -> None:
        """Also note what adopted workers need to import their modules anew."""
        from pytest_distparallel.rank.reimport.history import PLUGIN_NAME, ImportHistory

        self._history = history = ImportHistory(config)
        history.when_closed(lambda: self.other_names.update(history.lasting_reads))
        config.pluginmanager.register(history, PLUGIN_NAME)
        config.add_cleanup(history.close)

    def stop(self) -> None:
        if self._history:
            self._history.when_closed(self._stop)
        else:
            self._stop()

    def imports_begin(self) -> None:
        """What pytest and its plugins have started or opened so far is not the tests'."""
        self._from_others = _resources() - self._from_conftests

    def conftests_loaded(self) -> None:
        self._from_conftests = self._from_imports()

    def threads_from_imports(self) -> set[threading.Thread]:
        return {each for each in self._from_imports() if isinstance(each, threading.Thread)}

    def files_from_imports(self) -> set[str]:
        """By their targets, so that a copy of another's descriptor, such as stderr, is not one."""
        return {each for each in self._from_imports() if isinstance(each, str)}

    def _from_imports(self) -> set[object]:
        return _resources() - self._from_others

    def _note(self, name: str, frame: FrameType | None) -> None:
        if name == "PYTEST_CURRENT_TEST" or (self._history and self._history.is_looking()):
            return
        is_copied = False
        while frame is not None and _is_environs_own(frame):
            is_copied |= frame.f_code.co_name in ("copy", "__iter__")
            frame = frame.f_back
        reader = str(frame and frame.f_globals.get("__name__"))
        is_repeatable = self._history and self._history.note_read(name, reader)
        if name not in RANK_VARIABLES:
            if not is_repeatable:
                self.other_names.add(name)
        elif frame and not is_copied and _package_of(frame) not in TRUSTED_PACKAGES:
            self.first_read = self.first_read or (name, frame.f_code.co_filename, frame.f_lineno)
            self.has_read_master |= name.startswith("MASTER_")


IMPORT_WATCH = pytest.StashKey[ImportWatch]()


def _resources() -> set[object]:
    return {*threading.enumerate(), *open_files.targets().values()}


def _is_environs_own(frame: FrameType) -> bool:
    names = of_start_up.ENVIRON_MODULES
    return frame.f_globals.get("__name__") in names or _package_of(frame) == "collections"


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
