"""Python stacks: taking them, and telling whose code each frame is."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Literal

from pytest_distparallel.compat.originals import functools, os
from pytest_distparallel.protocol.codec import Message

_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


@dataclass(frozen=True)
class Frame(Message):
    file: str
    line: int
    function: str
    # Found where the frame is taken, since another machine may have other folders.
    owner: Owner | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.owner is None:
            object.__setattr__(self, "owner", owner_of(self.file))


def is_users(file: str) -> bool:
    return owner_of(file) == "user"


def is_runner(file: str) -> bool:
    return owner_of(file) == "runner"


def stack_of(frame: FrameType | None) -> list[Frame]:
    frames = []
    while frame is not None:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def parse_dump(text: str) -> list[Frame]:
    """The stack of the main thread in faulthandler's output, or of the thread that crashed."""
    threads = re.split(r"^(?=(?:Current thread|Thread|Stack) )", text, flags=re.MULTILINE)
    threads = [thread for thread in threads if _DUMPED_FRAME.search(thread)]
    if not threads:
        return []
    current = [thread for thread in threads if thread.startswith("Current thread")]
    # faulthandler lists the main thread last.
    chosen = current[-1] if current and "Fatal Python error" in text else threads[-1]
    found = _DUMPED_FRAME.findall(chosen)
    return [Frame(_unescape(file), int(line), name) for file, line, name in reversed(found)]


def _unescape(path: str) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda found: chr(int(found[found.lastindex or 0], 16)), path)


def reaches_runner(frames: Sequence[Frame]) -> bool:
    """Whether this is a main thread's stack, out to where pytest handed over."""
    return any(frame.owner == "runner" for frame in frames)


def without_harness(frames: Sequence[Frame]) -> list[Frame]:
    """The frames from where pytest last handed over to other code."""
    # A forked rank's stack begins with the controller's, which has frames of the user's too.
    runners = [index for index, frame in enumerate(frames) if frame.owner == "runner"]
    inner = frames[runners[-1] :] if runners else frames
    return [frame for frame in inner if frame.owner not in ("runner", "harness")]


def users_line(frames: Sequence[Frame]) -> Frame | None:
    return next(
        (frame for frame in reversed(without_harness(frames)) if frame.owner == "user"), None
    )


# "runner" is where pytest hands over to a test or a fixture, and "harness" the rest of pytest and
# of this plugin. "helper" is the standard library, and code that a test calls on our side.
Owner = Literal["user", "library", "torch", "helper", "harness", "runner"]

# The user's code, and the libraries between that and torch.
TELLS_CALLS_APART = ("user", "library")

_OURS = __file__.rsplit(os.sep, 2)[0] + os.sep
_STANDARD_LIBRARY = os.__file__.rpartition(os.sep)[0] + os.sep
# The first that a file lies in counts.
_IN_OURS: dict[str, Owner] = {
    "suites/": "user",
    "parity/": "helper",
    "rank/serve.py": "runner",
    "rank/shutdown.py": "runner",
    "launch/new_interpreter.py": "runner",
    "": "harness",
}
_PACKAGES: dict[str, Owner] = {
    "pluggy": "runner",
    **dict.fromkeys(("_pytest", "pytest", "xdist", "execnet"), "harness"),
    # torch's functions are wrapped by its decorators.
    **dict.fromkeys(("torch", "functorch", "typing_extensions"), "torch"),
}
_TEST_FILE = re.compile(r"test_.*|.*_test\.py")
# Tests that torch ships, for others' backends to run.
_TORCHS_TESTS = "testing/_internal/distributed/"


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith("<"):
        return "harness" if file.startswith("<frozen") else "helper"
    if file.startswith(_OURS):
        return next(owner for part, owner in _IN_OURS.items() if file.startswith(_OURS + part))
    for name, owner in _PACKAGES.items():
        for home in _homes_of(name):
            if file.startswith(home):
                return "library" if file.startswith(home + _TORCHS_TESTS) else owner
    if any(file.startswith(folder + os.sep) and _has_installs(folder) for folder in _import_path()):
        # Installed tests are the user's too.
        return "user" if is_test_file(file) else "library"
    if file.startswith(_STANDARD_LIBRARY):
        return "harness" if file == f"{_STANDARD_LIBRARY}multiprocessing/process.py" else "helper"
    return "user"


def runner_files() -> list[str]:
    """How the paths begin for which `is_runner` holds."""
    ours = [_OURS + part for part, owner in _IN_OURS.items() if owner == "runner"]
    packages = [name for name, owner in _PACKAGES.items() if owner == "runner"]
    return [*ours, *(home for name in packages for home in _homes_of(name))]


def is_test_file(file: str) -> bool:
    return bool(_TEST_FILE.fullmatch(file.rpartition(os.sep)[2]))


def _homes_of(name: str) -> list[str]:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name == "torch" and name not in sys.modules:
        # A host reads its ranks' stacks, and need not have imported it.
        spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return []
    return [folder + os.sep for folder in spec.submodule_search_locations or ()] or [spec.origin]


def _import_path() -> Iterator[str]:
    return (entry.rstrip(os.sep) for entry in sys.path if isinstance(entry, str) and entry)


def _has_installs(folder: str) -> bool:
    return folder.rpartition(os.sep)[2] in ("site-packages", "dist-packages")


def chain_of(error: BaseException | None) -> list[BaseException]:
    """The error, then the one in whose handling it was raised, and so on."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        seen.append(error)
        error = error.__context__
    return seen
