"""Python stacks: taking them, and telling the user's frames from the machinery's."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

from pytest_distparallel.wire.codec import Message

_HARNESS = re.compile(
    r"/(_pytest|pluggy|xdist|execnet|pytest)/|/pytest_distparallel/(?!suites/|parity/)|^<frozen"
    r"|/multiprocessing/process\.py"
)
_RUNNER = re.compile(r"/pluggy/|/pytest_distparallel/(rank/(serving|shutdown)|host/collecting)\.py")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/torch/distributed/")
_TORCH = re.compile(r"/(site|dist)-packages/(torch/|typing_extensions\.py)|/torch/distributed/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


@dataclass(frozen=True)
class Frame(Message):
    file: str
    line: int
    function: str


@functools.cache
def is_users(file: str) -> bool:
    if _HARNESS.search(file) or "/pytest_distparallel/parity/" in file:
        return False
    if _INSTALLED.search(file):
        # Installed tests are the user's too.
        return file.rpartition("/")[2].startswith("test_") or "pytest_distparallel/suites/" in file
    return not file.startswith((_STANDARD_LIBRARY, "<"))


@functools.cache
def tells_calls_apart(file: str) -> bool:
    """The user's code, and the libraries between that and torch."""
    if is_users(file) or _HARNESS.search(file) or _TORCH.search(file):
        return is_users(file)
    return bool(_INSTALLED.search(file)) and "/pytest_distparallel/" not in file


@functools.cache
def is_runner(file: str) -> bool:
    """Whether this is where pytest hands over to a test or a fixture."""
    return bool(_RUNNER.search(file))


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
    return any(is_runner(frame.file) for frame in frames)


def without_harness(frames: Sequence[Frame]) -> list[Frame]:
    """The frames from where pytest last handed over to other code."""
    # A forked rank's stack begins with the controller's, which has frames of the user's too.
    runners = [index for index, frame in enumerate(frames) if is_runner(frame.file)]
    inner = frames[runners[-1] :] if runners else frames
    return [frame for frame in inner if not _HARNESS.search(frame.file)]


def users_line(frames: Sequence[Frame]) -> Frame | None:
    return next(
        (frame for frame in reversed(without_harness(frames)) if is_users(frame.file)), None
    )
