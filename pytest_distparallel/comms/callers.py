"""Says who made a call: the stack, the thread, and the module that DDP or FSDP acted for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile
from types import CodeType, FrameType
from typing import Any

from pytest_distparallel.comms import ddp_fsdp, threads
from pytest_distparallel.compat import private_python, private_torch
from pytest_distparallel.compat.originals import threading
from pytest_distparallel.protocol.calls import CALLBACK, Line, Module, Sharding
from pytest_distparallel.protocol.stacks import TELLS_CALLS_APART, Frame, is_users, owner_of

# Of a deeper stack, the two ends and the user's frames are kept.
_INNER_CALLERS, _OUTER_CALLERS = 10, 6
_NOT_BLOCKING = ("isend", "irecv", "batch_isend_irecv")
_NAME_KEY, _BATCH_KEY = "distparallel name", "distparallel batch"
_ORIGIN_KEY = "distparallel origin"


@dataclass
class Caller:
    # The user's line.
    site: Frame | None = None
    lines: list[Line] = field(default_factory=list)
    # The instructions inside torch that led from that line to the call.
    origins: list[object] = field(default_factory=list)
    from_cpp: bool = False
    # For a transfer, whether torch's function waits for it; and the batch that it belongs to.
    blocks: bool = False
    batch: int | None = None
    module: Module | None = None
    thread: str = ""

    def fields(self) -> dict[str, Any]:
        """What an Operation keeps of it."""
        site = self.site or (Frame(*self.lines[0]) if self.lines else None)
        kept = {"site": site, "callers": tuple(self.lines), "module": self.module}
        return kept | {"thread": self.thread}


class Callers:
    def __init__(self) -> None:
        self._main = threads.main_ident()
        self._modules = ddp_fsdp.WrappedModules()
        self._names = {CALLBACK: 1}
        self._batches = 0
        self._shardings: list[tuple[Line, ...]] = []

    def install(self) -> None:
        ddp_fsdp.note_each_sharding(self._note_sharding)

    def begin_test(self) -> None:
        self._shardings = []

    def _note_sharding(self) -> Sharding:
        self._shardings.append(stack := tuple(self.trace().lines))
        return Sharding(len(self._shardings), stack, self._shardings.count(stack))

    def trace(self) -> Caller:
        caller, found = Caller(thread=self.thread()), None
        innermost = ""
        for frame in _stack():
            code, module = frame.f_code, frame.f_globals.get("__name__", "")
            if (owner := owner_of(code.co_filename)) in TELLS_CALLS_APART:
                caller.lines.append((code.co_filename, frame.f_lineno or 0, code.co_name))
                if caller.site is None and owner == "user":
                    caller.site = Frame(*caller.lines[-1], owner)
            elif owner == "harness":
                continue
            elif caller.site is None and owner == "torch":
                caller.origins.append((code, frame.f_lasti))
                if module == private_torch.API_MODULE:
                    self._note_function(caller, frame)
                elif found is None and module in ddp_fsdp.MODULES:
                    found = self._modules.of_frame(frame)
            if not innermost and module != private_torch.OPERATOR_MODULE:
                innermost = module
        caller.from_cpp = (innermost or "torch.autograd").startswith(
            ("torch.autograd", "torch.nn", "torch.distributed.utils")
        )
        if found is None:
            found = self._modules.of_reducer()
        caller.module = found and Module(*found)
        if middle := caller.lines[_INNER_CALLERS:-_OUTER_CALLERS]:
            kept = dict.fromkeys(line for line in middle if is_users(line[0]))
            caller.lines[_INNER_CALLERS:-_OUTER_CALLERS] = kept
        return caller

    def _note_function(self, caller: Caller, frame: FrameType) -> None:
        caller.blocks = frame.f_code.co_name not in _NOT_BLOCKING
        if frame.f_code.co_name == "batch_isend_irecv":
            # On gloo it is a plain loop, and only its frame shows which transfers go together.
            self._batches += 1
            caller.batch = frame.f_locals.setdefault(_BATCH_KEY, self._batches)

    def thread(self) -> str:
        """A name that no other thread has had. Autograd's threads go by that of their master."""
        ident = acting_for()
        if ident == self._main:
            return ""
        return self.name_of(ident) or CALLBACK

    def name_of(self, ident: int) -> str | None:
        if (thread := private_python.listed_thread(ident)) is None:
            return None
        if _NAME_KEY not in vars(thread):
            name = thread.name or "unnamed"
            self._names[name] = twins = self._names.get(name, 0) + 1
            vars(thread)[_NAME_KEY] = name if twins == 1 else f"{name} ({twins})"
        return str(vars(thread)[_NAME_KEY])


def acting_for() -> int:
    """The ident of this thread, or of the one whose backward pass it runs."""
    ident = threading.get_ident()
    if private_python.listed_thread(ident) is None and private_torch.is_in_backward_pass():
        frames = private_python.innermost_frames()
        del frames[ident]
        return next(
            (i for i, frame in frames.items() if private_torch.is_backward(frame.f_code)), ident
        )
    return ident


def working_for(ident: int) -> list[int]:
    """A thread, and in its backward pass those that Python did not start, as autograd's are."""
    frames = private_python.innermost_frames()
    del frames[threading.get_ident()]
    if not private_torch.is_backward(frames[ident].f_code):
        return [ident]
    return [ident, *(other for other in frames if private_python.listed_thread(other) is None)]


def must_wait_itself(entry: CodeType) -> bool:
    """Whether a test or a library called the function of torch.distributed, and owes it a wait.

    torch's own code, such as DDP's, may wait where we cannot see. A checkpoint breaks off its
    recomputation at any line, and the forward pass has already shown what that code does.
    `entry` is where the call left Python: a mode's frames may lie between that and here.
    """
    for frame in dropwhile(lambda frame: frame.f_code is not entry, _stack()):
        if (owner := owner_of(frame.f_code.co_filename)) in TELLS_CALLS_APART:
            return not (
                private_torch.is_in_backward_pass() and any(map(private_torch.recomputes, _stack()))
            )
        if owner == "torch" and frame.f_globals.get("__name__") not in private_torch.API_WRAPPERS:
            return False
    return False


def note_origin(thread: object) -> None:
    """As a thread is started."""
    vars(thread)[_ORIGIN_KEY] = users_line() or origin()


def origin() -> Frame | None:
    """The user's line that started this thread, such as a call of `async_save`."""
    return getattr(private_python.listed_thread(acting_for()), _ORIGIN_KEY, None)


def users_line() -> Frame | None:
    frame = next((frame for frame in _stack() if is_users(frame.f_code.co_filename)), None)
    return frame and Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def _stack() -> Iterator[FrameType]:
    """Out to where pytest handed over. On an accelerator, backward has a thread of its own."""
    frame: FrameType | None = private_python.frame_at(2)
    for is_own in (True, False):
        while frame is not None:
            if owner_of(frame.f_code.co_filename) == "runner":
                return
            yield frame
            frame = frame.f_back
        if is_own and (master := acting_for()) != threading.get_ident():
            frame = private_python.innermost_frames().get(master)
