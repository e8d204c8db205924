"""Sees what a test does to files under --dist-vary, so that a report can name both ends of a race.

Python's audit events show most of it. They miss a write by native code, such as `torch.save`'s,
which is found by looking at the file each time that a call returns to the user's code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from pytest_distparallel.compat import private_python
from pytest_distparallel.compat.originals import os, sys, threading
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_torch import hide_from_compiler
from pytest_distparallel.protocol.messages import FileVerb
from pytest_distparallel.protocol.stacks import Frame, owner_of

_FILES = Patch(
    Where.RANK,
    "With `--dist-vary`: an audit hook, and at times `sys.setprofile`",
    "To name the lines at which two ranks use one file",
)

# For each event: what it does, and which of its arguments are the path and a folder's descriptor.
_EVENTS: dict[str, Sequence[tuple[FileVerb, int, int | None]]] = {
    "open": [("read", 0, None)],
    "os.listdir": [("listed", 0, None)],
    "os.scandir": [("listed", 0, None)],
    "os.rename": [("removed", 0, 2), ("wrote", 1, 3)],
    "os.mkdir": [("made", 0, 2)],
    "os.remove": [("removed", 0, 1)],
    "os.rmdir": [("removed", 0, 1)],
    "shutil.rmtree": [("removed", 0, None)],
}
# Between two holds, so that a test which reads a data set or compiles a model stays quick.
_MOST_USES, _MOST_PROFILE_EVENTS = 64, 200_000


class FileUses:
    """Calls `tell(verb, path, line)` on the main thread, before the use if Python makes it."""

    def __init__(self, tell: Callable[[FileVerb, str, Frame], None]) -> None:
        self._tell, self._main = tell, threading.get_ident()
        self._told: set[tuple[FileVerb, str]] = set()
        self._profile: object = None
        self._only_changes = False
        # Python cannot remove an audit hook, so between tests it has no event to act on.
        events = self._events = dict(_EVENTS)
        _FILES.undone_by(self.end)

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in events and threading.get_ident() == self._main:
                # Python will refuse such arguments itself.
                with contextlib.suppress(TypeError, ValueError, OSError):
                    for use in _EVENTS[event]:
                        self._note(event, arguments, *use)

        hide_from_compiler(audit)
        self.end()
        sys.addaudithook(audit)

    def begin(self, only_changes: bool) -> None:
        """With `only_changes`, it tells only of paths that are made or removed."""
        self._only_changes = only_changes
        self._events.update(_EVENTS)

    def end(self) -> None:
        self._events.clear()
        self.next_stretch()

    def next_stretch(self) -> None:
        self._told.clear()
        if self._profile and sys.getprofile() is self._profile:
            sys.setprofile(None)

    def _note(
        self,
        event: str,
        arguments: tuple[Any, ...],
        verb: FileVerb,
        path_at: int,
        folder_at: int | None,
    ) -> None:
        if self._only_changes and verb not in ("made", "removed"):
            return
        if len(self._told) >= _MOST_USES or (folder_at and arguments[folder_at] != -1):
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            verb = "wrote"
        path = _absolute(arguments[path_at])
        if verb in ("made", "removed") and (_version(path) is None) != (verb == "made"):
            return
        if (verb, path) not in self._told and (site := _users_line(private_python.frame_at(1))):
            self._told.add((verb, path))
            self._tell(verb, path, site)

    def look_for_writes_to(self, paths: Sequence[str]) -> None:
        """Until the next stretch. A test's own profiler is left alone."""
        if not paths or sys.getprofile():
            return
        versions, events = {path: _version(path) for path in paths}, 0

        def profile(frame: FrameType, event: str, _: object) -> None:
            nonlocal events
            if (events := events + 1) > _MOST_PROFILE_EVENTS:
                sys.setprofile(None)
            caller = frame.f_back if event == "return" else frame if event == "c_return" else None
            if caller is None or owner_of(caller.f_code.co_filename) != "user":
                return
            for path, before in list(versions.items()):
                if _version(path) not in (before, None):
                    del versions[path]
                    if ("wrote", path) not in self._told:
                        self._tell("wrote", path, _line_of(caller))

        hide_from_compiler(profile)
        self._profile = profile
        sys.setprofile(profile)


def _absolute(file: Any) -> str:
    """`os.path` would call functions that a test may have mocked."""
    given = os.fspath(file)
    path = given if isinstance(given, str) else given.decode(errors="surrogateescape")
    whole = path if path.startswith(os.sep) else f"{os.getcwd()}{os.sep}{path}"
    return os.sep + os.sep.join(part for part in whole.split(os.sep) if part not in ("", "."))


def _version(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _users_line(frame: FrameType | None) -> Frame | None:
    """None for what pytest or an import does."""
    while frame is not None and frame.f_globals.get("__package__") != "importlib":
        owner = owner_of(frame.f_code.co_filename)
        if owner in ("user", "runner"):
            return _line_of(frame) if owner == "user" else None
        frame = frame.f_back
    return None


def _line_of(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
