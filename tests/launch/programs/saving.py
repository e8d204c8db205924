"""What the programs share."""

import ctypes
import time
from pathlib import Path

import torch.distributed as dist

OUT = Path("out").absolute()
OUT.mkdir(exist_ok=True)


def save(name, text="saved", after=0):
    time.sleep(after)
    (OUT / name).write_text(text)


def assert_alike(value):
    dist.all_gather_object(found := [None, None], value)
    assert found[0] == found[1]


class Saver:
    def __init__(self, name):
        self.name = name

    def __del__(self):
        save(self.name)


def write_natively(name):
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"saved", ctypes.c_void_p(libc.fopen(bytes(OUT / name), b"w")))
