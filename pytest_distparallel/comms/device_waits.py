"""Finds the threads that spin inside a native library, as one that waits for a GPU does.

Any line can block on the device: `int(x)`, a copy, or the first launch of a kernel. Python shows
nothing of that, so the C library's profiler is asked where a thread's program counter is.

Drivers spin as they wait. It needs glibc.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from types import CodeType

import torch

from pytest_distparallel import devices
from pytest_distparallel.comms import threads, waits
from pytest_distparallel.compat.originals import ctypes, functools, os, signal, sys
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.protocol import proc
from pytest_distparallel.protocol.lifetime import signal_thread

_SAMPLING = Patch(
    Where.CHECKS,
    "The `SIGPROF` handler and Python's switch interval, while a stalled rank on a GPU is sampled",
    "To see whether a thread waits inside the driver",
)

_SAMPLES = 64
_SAMPLE_MICROSECONDS = 100
_PAGE = 4096
_MOST_PAGES = 1 << 18
# More than any C library's `struct sigaction` takes.
_SIGACTION_BYTES = 512
# profil() counts a sample in bucket (address - start) / 2 * scale / 65536: one for each page.
_SCALE = 2 * 65536 // _PAGE

# Its calls keep the GIL.
_libc = ctypes.PyDLL(None)


def spinning_in(libraries: Sequence[str], idents: Iterable[int]) -> list[int]:
    """Of these threads and autograd's, those inside a file whose name begins as one given does.

    A thread of autograd's that is not in `idents` is returned by its id in the kernel.
    """
    # A test's own profiler is left alone.
    if (
        not (sys.platform == "linux" and hasattr(_libc, "profil"))
        or signal.getitimer(signal.ITIMER_PROF)[0]
    ):
        return []
    names = proc.thread_names()
    tasks = {task: task for task in names if names[task].startswith(threads.AUTOGRAD_NAME)}
    for ident in idents:
        # Asking about a thread that has ended since is undefined.
        if ident in threads.innermost_frames():
            tasks[threads.task_of(ident)] = ident
    # A signal would cut short a sleeper's system call.
    running = [task for task in tasks if proc.thread_state(task) == "R"]
    code = _code_of(tuple(libraries)) if running else []
    return [tasks[task] for task in running if any(_is_seen_within(task, part) for part in code)]


def _code_of(libraries: tuple[str, ...]) -> list[range]:
    code = (each for each in proc.memory_maps() if "x" in each.permissions)
    return [each.addresses for each in code if each.file.rpartition("/")[2].startswith(libraries)]


@functools.cache
def _buckets() -> ctypes.Array[ctypes.c_ushort]:
    return (ctypes.c_ushort * _MOST_PAGES)()


def _ignore_late_samples() -> None:
    before = _libc.signal(signal.SIGPROF, ctypes.c_void_p(signal.SIG_IGN))
    if before != signal.SIG_IGN:
        _SAMPLING.undone_by(lambda: _libc.signal(signal.SIGPROF, ctypes.c_void_p(signal.SIG_DFL)))


def _is_seen_within(task: int, code: range) -> bool:
    """A thread can be held up inside the signal's handler, and count its sample at any later time.

    So the buckets are never freed, and profil() is never told to stop, which would drop them.
    """
    buckets, pages = _buckets(), min(len(code) // _PAGE, _MOST_PAGES)
    size = ctypes.c_size_t(pages * ctypes.sizeof(ctypes.c_ushort))
    ctypes.memset(buckets, 0, size.value)
    if signal.getsignal(signal.SIGPROF) == signal.SIG_DFL:
        # By default a late signal ends the process.
        _ignore_late_samples()
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(signal.SIGPROF, None, action)
    # While we keep the GIL, a loop that only polls the driver from Python stands still outside it.
    interval = sys.getswitchinterval()

    def put_back() -> None:
        _libc.sigaction(signal.SIGPROF, action, None)
        sys.setswitchinterval(interval)

    sys.setswitchinterval(1)
    with _SAMPLING.undone_by(put_back):
        _libc.usleep(round(2e6 * min(interval, 0.01)))
        if _libc.profil(buckets, size, ctypes.c_size_t(code.start), _SCALE) != 0:
            return False
        # Its own timer would sample every thread.
        signal.setitimer(signal.ITIMER_PROF, 0)
        for _ in range(_SAMPLES):
            signal_thread(os.getpid(), task, signal.SIGPROF)
            _libc.usleep(_SAMPLE_MICROSECONDS)
    return any(buckets[:pages])


def held_by_driver(device_type: str, candidates: Iterable[int]) -> Iterable[int]:
    libraries = devices.DRIVER_LIBRARIES.get(device_type)
    return spinning_in(libraries, candidates) if libraries else ()


def synchronizing_functions(device: torch.device) -> dict[CodeType, bool]:
    """The code of each, and whether it waits for the whole device."""
    module = torch.get_device_module(device)
    parts = [(getattr(module, name, None), False) for name in ("Stream", "Event")]
    found = {waits.SYNCHRONIZE_CODE: True}
    for owner, is_whole in ((torch.accelerator, True), (module, True), *parts):
        if code := getattr(inspect.unwrap(getattr(owner, "synchronize", id)), "__code__", None):
            found[code] = is_whole
    return found
