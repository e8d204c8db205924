"""Python stacks: taking them, and telling the user's frames from the machinery's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType

from pytest_distparallel.protocol.codec import Message
from pytest_distparallel.protocol.owners import Owner, owner_of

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
