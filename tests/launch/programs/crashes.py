"""Each test passes, and leaves what crashes its process as that ends."""

import atexit
import ctypes
import os

KEPT = []


class Handle:
    def __del__(self, abort=os.abort):
        abort()


def test_exit_handler(world):
    atexit.register(os.abort)


def test_finalizer(world):
    KEPT.append(Handle())


def test_native_destructor(world):
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.abort, None, None)
