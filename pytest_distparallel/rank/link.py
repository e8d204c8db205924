"""A rank's ties to its host: messages, standard streams, stack dumps and its own end."""

from __future__ import annotations

import io
import sys as real_sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass

from pytest_distparallel.compat import interception, private_python
from pytest_distparallel.compat.originals import ctypes, faulthandler, os, signal, sys
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.protocol import lifetime
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.codec import Message, encode_in_run
from pytest_distparallel.protocol.messages import Input, NeedInput, Unwind
from pytest_distparallel.protocol.specs import RankSpec

_STREAMS = Patch(
    Where.RANK,
    "`sys.stdin`, `sys.stdout` and `sys.stderr`",
    "Output survives a crash, and a debugger reaches the terminal",
)
_CRASHES = Patch(
    Where.RANK,
    "`faulthandler`, for crashes, `SIGTERM` and one real-time signal",
    "A rank that dies or hangs leaves a stack",
)


_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Descriptors:
    """The open files that a rank is born with. `store` is -1 unless the rank is to serve it."""

    commands: int
    probes: int
    stdout: int
    stderr: int
    dump: int
    journal: int
    store: int


class Link:
    def __init__(self, spec: RankSpec, descriptors: Descriptors, host: int) -> None:
        lifetime.die_with(host)
        for descriptor in astuple(descriptors):
            if descriptor >= 0:
                os.set_inheritable(descriptor, False)
        self.descriptors = descriptors
        self.run = 0
        self.commands = Channel.from_descriptor(descriptors.commands)
        self.probes = Channel.from_descriptor(descriptors.probes)
        self._pid = os.getpid()
        name = "__stdoutp" if sys.platform == "darwin" else "stdout"
        self._c_stdout = ctypes.c_void_p.in_dll(_libc, name)
        self._take_streams()
        self.catch_crashes()
        os.register_at_fork(after_in_child=_leave_dump_file_alone)
        self._defaults = spec.default_variables
        _set_variables(spec)

    def send(self, message: Message, patience: float = -1) -> None:
        self.commands.send_line(encode_in_run(self.run, message), patience)

    @property
    def is_in_child(self) -> bool:
        return os.getpid() != self._pid

    def end_if_child(self, error: BaseException | None) -> None:
        """A child that the test forked, and that has run on into pytest, must not report."""
        if self.is_in_child:
            private_python.exit_at_once(private_python.status_for(error))

    def flush_output(self) -> None:
        """Push out what went to the original stdout, or to C's, so that its test gets it."""
        with suppress(AttributeError, OSError, ValueError):
            sys.__stdout__.flush()  # type: ignore[union-attr]
        _libc.fflush(self._c_stdout)

    def _take_streams(self) -> None:
        null = os.open(os.devnull, os.O_RDONLY)
        for target, source in enumerate((null, self.descriptors.stdout, self.descriptors.stderr)):
            os.dup2(source, target)
            os.close(source)
        # Unbuffered, so that a crash loses nothing.
        stdout, stderr = (
            io.TextIOWrapper(
                io.FileIO(descriptor, "w", closefd=False),
                encoding="utf-8",
                errors="backslashreplace",
                write_through=True,
            )
            for descriptor in (1, 2)
        )
        self.stdin = _DebuggerInput(self)
        for name, stream in (("stdin", self.stdin), ("stdout", stdout), ("stderr", stderr)):
            _STREAMS.set(real_sys, name, stream)

    def catch_crashes(self) -> None:
        """Have every way of dying that allows it leave a Python stack behind."""
        dump = self.descriptors.dump
        faulthandler.enable(dump)
        faulthandler.register(lifetime.DUMP_SIGNAL, dump)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, dump, chain=True)
        _CRASHES.undone_by(_stop_catching_crashes)
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def dump_stack(status: int) -> None:
            if not self.is_in_child:
                faulthandler.dump_traceback(dump, all_threads=False)

        interception.intercept_exit(dump_stack)

    def abandon(self, users_variables: Iterable[str]) -> None:
        """In a fork that outlives the rank: let go of all that ties it to the rank's host."""
        for name in set(self._defaults) - set(users_variables):
            if os.environ.get(name) == self._defaults[name]:
                del os.environ[name]
        faulthandler.unregister(lifetime.DUMP_SIGNAL)
        self.commands.close()
        self.probes.close()
        for descriptor in (self.descriptors.dump, self.descriptors.journal, self.descriptors.store):
            if descriptor >= 0:
                os.close(descriptor)
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 1)
        os.dup2(null, 2)
        os.close(null)


def _stop_catching_crashes() -> None:
    faulthandler.unregister(signal.SIGTERM)
    faulthandler.unregister(lifetime.DUMP_SIGNAL)
    faulthandler.disable()


def _leave_dump_file_alone() -> None:
    """The death of a test's own child, such as a data loader's worker, is not the rank's."""
    faulthandler.unregister(signal.SIGTERM)
    faulthandler.enable(2)


def _set_variables(spec: RankSpec) -> None:
    for name in list(os.environ):
        # Under torchrun these would send the rank's rendezvous to the agent's store.
        if name.startswith("TORCHELASTIC_"):
            del os.environ[name]
    for name, value in spec.default_variables.items():
        os.environ.setdefault(name, value)
    os.environ.update(spec.variables)


class _DebuggerInput(io.TextIOBase):
    """Stands in for stdin: a debugger's prompt is answered at the controller's terminal."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        if private_python.frame_at(1).f_globals.get("__name__") not in ("cmd", "pdb", "code"):
            self.read()
        self._link.send(NeedInput())
        answer = self._link.commands.receive(leaving=(Unwind,))
        return answer.line if isinstance(answer, Input) else ""

    def read(self, size: int | None = -1) -> str:
        raise OSError("a rank has no standard input, except for breakpoint() and --pdb")
