"""A plugin that loads before ours, and takes references that no patch of a name would reach."""

import functools

from torch.multiprocessing import spawn
from torch.multiprocessing.spawn import start_processes

on_two = functools.partial(spawn, nprocs=2)


def launch(function, *arguments, start=start_processes):
    start(function, arguments, 1)
