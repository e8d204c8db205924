"""The standard library as it was before any test ran.

A rank's own code runs beside a test, inside its calls, and while its wider fixtures last. With its
modules taken from here, a mock neither misleads it nor records its calls. `from time import time`
would not do: freezegun and pyfakefs replace such names in every module.

These are copies, so assign to the real module, and read from it whatever changes. A function
written in Python still sees the real modules, so prefer those written in C.
"""

from __future__ import annotations

import _signal as raw_signal  # Ten times as quick as `signal`, which looks for an enum.
import ctypes
import faulthandler
import functools
import gc
import hashlib
import operator
import os
import signal
import sys
import threading
import time
import weakref
import zlib
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

__all__ = [
    "ctypes",
    "faulthandler",
    "functools",
    "gc",
    "hashlib",
    "operator",
    "os",
    "raw_signal",
    "signal",
    "sys",
    "threading",
    "time",
    "weakref",
    "zlib",
]


def copy_of(module: ModuleType, *submodules: str) -> Any:
    names = vars(module) | {name: copy_of(getattr(module, name)) for name in submodules}
    return SimpleNamespace(**names)


if not TYPE_CHECKING:
    globals().update({name: copy_of(globals()[name]) for name in __all__})
