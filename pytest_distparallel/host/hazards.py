"""What would make a fork of this process a wrong rank, and the search for it."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace

import pytest

from pytest_distparallel import devices
from pytest_distparallel.host.import_watch import ImportWatch, Read
from pytest_distparallel.host.sharing import shared_by_fork
from pytest_distparallel.internals import of_start_up
from pytest_distparallel.rank import threads


@dataclass(frozen=True)
class Hazards:
    platform: str = "linux"
    # The device type whose driver collection initialised, and whether only by asking for a device.
    driver: str | None = None
    only_asked: bool = False
    native_threads: bool = False
    group_made: bool = False
    # Which variable the user's code read, and where.
    variable_read: tuple[str, str] | None = None
    # Whether this process collected as a made-up rank 0, for --dist-all.
    posed: bool = False
    # The name of a Python thread that collection started.
    thread: str | None = None
    # An open file, a socket or memory that a rank cannot make its own.
    shared: str | None = None
    # Whether each rank needs a hash seed of its own.
    varied: bool = False

    def fatal(self) -> str | None:
        """Why a fork of this process cannot work at all."""
        if self.group_made:
            return "collection made a process group"
        if self.driver and self.only_asked:
            return f"collection asked for a {self.driver} device, which starts its driver"
        if self.driver:
            return f"collection initialised the {self.driver} driver"
        if self.posed:
            return "--dist-all gives each rank its variables before conftest.py loads"
        if self.varied:
            return "--dist-vary gives each rank its own hash seed"
        return None

    def first(self) -> str | None:
        if fatal := self.fatal():
            return fatal
        if self.variable_read:
            name, place = self.variable_read
            return f"{place} reads {name} during collection, and each rank needs its own answer"
        if self.thread:
            return f"collection started a thread ({self.thread}), which a fork would lose"
        if self.native_threads:
            return "collection started a thread pool (such as OpenMP's), which a fork would lose"
        if self.shared:
            return f"forked ranks would share {self.shared}"
        return "forking is unsafe on macOS" if self.platform == "darwin" else None

    def in_a_server(self) -> Hazards:
        """Those that remain if each rank collects, with its variables and the safe device check."""
        driver = None if self.only_asked else self.driver
        return replace(self, driver=driver, variable_read=None, posed=False, varied=False)


def find_hazards(config: pytest.Config, watch: ImportWatch) -> Hazards:
    import torch
    import torch.distributed as dist

    read = describe_read(config, watch.first_read)
    if sys.platform == "darwin":
        return Hazards(sys.platform, variable_read=read)
    driver = initialised_driver()
    module = torch.get_device_module(driver) if driver else None
    # Merely asking for a device counts, as torch's test helpers do. With none, no harm is done.
    if module and not module.is_available():
        driver = None
    # Progress bars work without their monitor.
    started = [
        t.name for t in watch.threads_from_imports() if not of_start_up.is_progress_monitor(t)
    ]
    return Hazards(
        sys.platform,
        driver,
        only_asked=not getattr(module, "is_initialized", lambda: True)(),
        native_threads=_has_native_threads(),
        group_made=dist.is_initialized(),
        variable_read=read,
        thread=min(started, default=None),
        shared=next(shared_by_fork(watch.files_from_imports()), None),
    )


def describe_read(config: pytest.Config, read: Read | None) -> tuple[str, str] | None:
    return read and (read[0], f"{os.path.relpath(read[1], config.invocation_params.dir)}:{read[2]}")


def initialised_driver() -> str | None:
    """Only a forked child can tell. The fork also has OpenBLAS stop its own, harmless, pool."""
    from pytest_distparallel.host.detaching import fork
    from pytest_distparallel.internals import of_torch

    accelerator = devices.built_in_accelerator()
    if accelerator is None and not _has_native_threads():
        return None
    child = fork(lambda: int(accelerator is not None and of_torch.is_in_bad_fork(accelerator)))
    return accelerator if os.waitpid(child, 0)[1] else None


def _has_native_threads() -> bool:
    """Whether there are more of the threads that OpenMP and autograd start than Python has."""
    names = threads.names()
    ours = names.get(os.getpid())
    # Threads that a library has named, such as an allocator's, look after their own forks.
    suspects = [n for n in names.values() if n == ours or n.startswith(threads.AUTOGRAD_NAME)]
    return len(suspects) > len(threads.innermost_frames())
