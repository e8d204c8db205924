"""Tells whether a thread spins inside a native library, as one that waits for a GPU does.

Any line can block on the device: `int(x)`, a copy, or the first launch of a kernel. Python shows
nothing of that, so the C library's profiler is asked where the thread's program counter is.
"""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from pytest_distparallel.rank import threads

_SAMPLES = 16
_SAMPLE_MICROSECONDS = 100
_PAGE = 4096
# profil() counts a sample in bucket (address - start) / 2 * scale / 65536: one for each page.
_SCALE = 2 * 65536 // _PAGE

# Its calls keep the GIL, so a loop that only polls the driver from Python stands still outside it.
_libc = ctypes.PyDLL(None)


def is_spinning_in(ident: int, libraries: Sequence[str]) -> bool:
    """`libraries` are the beginnings of file names."""
    native_id = threads.native_id(ident)
    # A signal would cut short a sleeper's system call. A test's own profiler is left alone.
    if not native_id or threads.is_asleep(ident) or signal.getitimer(signal.ITIMER_PROF)[0]:
        return False
    return any(_is_seen_within(native_id, code) for code in _code_of(tuple(libraries)))


def _code_of(libraries: tuple[str, ...]) -> list[range]:
    found = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, permissions, *_, file = line.split(maxsplit=5)
        if "x" in permissions and os.path.basename(file).startswith(libraries):
            found.append(range(*(int(address, 16) for address in addresses.split("-"))))
    return found


def _is_seen_within(native_id: int, code: range) -> bool:
    buckets = (ctypes.c_ushort * (len(code) // _PAGE))()
    if signal.getsignal(signal.SIGPROF) == signal.SIG_DFL:
        # profil() puts this back when it stops, and by default a late signal ends the process.
        _libc.signal(signal.SIGPROF, ctypes.c_void_p(signal.SIG_IGN))
    size, start = ctypes.c_size_t(ctypes.sizeof(buckets)), ctypes.c_size_t(code.start)
    if _libc.profil(buckets, size, start, _SCALE) != 0:
        return False
    try:
        # Its own timer would sample every thread.
        signal.setitimer(signal.ITIMER_PROF, 0)
        for _ in range(_SAMPLES):
            _libc.usleep(_SAMPLE_MICROSECONDS)
            _libc.tgkill(os.getpid(), native_id, signal.SIGPROF)
        _libc.usleep(_SAMPLE_MICROSECONDS)
    finally:
        _libc.profil(None, 0, 0, 0)
    return any(buckets)
