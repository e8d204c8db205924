"""Finds what makes a fork unsafe: what collection left in the process, and its reads of `RANK`.

Threads, files and children are listed in resources.py. controller/start_method.py decides.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import re
import sys
from collections.abc import Iterator, Set
from pathlib import Path

import pytest

from pytest_distparallel import devices
from pytest_distparallel.comms import threads
from pytest_distparallel.compat import private_pytest, private_python
from pytest_distparallel.integrations import session_end
from pytest_distparallel.launch import resources
from pytest_distparallel.launch.collection_watch import (
    EVERY_VARIABLE,
    RANK_VARIABLES,
    CollectionWatch,
)
from pytest_distparallel.launch.processes import fork
from pytest_distparallel.protocol import proc
from pytest_distparallel.protocol.specs import Hazards
from pytest_distparallel.protocol.stacks import Frame, is_users
from pytest_distparallel.rank import user_code

_NAMES = "|".join(sorted(RANK_VARIABLES))
_IN_SOURCE = re.compile(f"""["']({_NAMES})["']""".encode())
_LOST = "which a fork would lose or share"


def has_no_forks() -> bool:
    return sys.platform == "darwin"


def find_hazards(
    config: pytest.Config, watch: CollectionWatch, variables: Set[str] = RANK_VARIABLES
) -> Hazards:
    """`variables` are those that differ from rank to rank."""
    import torch
    import torch.distributed as dist

    look = _look_at(config, watch, variables)
    if has_no_forks():
        return Hazards(owned=NO_FORKS_HERE, by_rank=look)
    unworkable = needs_new_process = None
    if driver := initialised_driver():
        module = torch.get_device_module(driver)
        # Merely asking for a device counts, as torch's test helpers do. With none, no harm is done.
        if module.is_available() and getattr(module, "is_initialized", lambda: True)():
            unworkable = f"collection initialised the {driver} driver"
        elif module.is_available():
            needs_new_process = f"collection asked for a {driver} device, which starts its driver"
    if dist.is_initialized():
        unworkable = "collection made a process group"
    return Hazards(unworkable, next(_owned(config, watch), None), needs_new_process, look)


def _owned(config: pytest.Config, watch: CollectionWatch) -> Iterator[str]:
    new = resources.snapshot() - watch.held_before
    for file in private_pytest.files_of_reporters(config):
        with contextlib.suppress(OSError):
            new.discard(resources.of_file(file))
    for deed in sorted(holding.deed for holding in new):
        yield f"collection {deed}, {_LOST}"
    if _has_native_threads():
        yield f"collection started a thread pool (such as OpenMP's), {_LOST}"
    must_run = "which must run in each process that ran tests"
    if site := watch.suite_exit_handler():
        yield f"{_place(config, site)} registers an exit handler, {must_run}"
    for hook, file in session_end.suite_hooks(config):
        yield f"{os.path.relpath(file, config.invocation_params.dir)} has {hook}, {must_run}"
    for kind in set(map(type, gc.get_objects())):
        code = getattr(private_python.finalizer_of(kind), "__code__", None)
        if code and is_users(code.co_filename):
            yield f"collection made a {kind.__name__}, whose __del__ must run in each process"


def _look_at(config: pytest.Config, watch: CollectionWatch, variables: Set[str]) -> str | None:
    own_answer = "during collection, and each rank needs its own answer"
    for name, site in watch.looks().items():
        if name in variables or name == EVERY_VARIABLE:
            what = "copies the environment" if name == EVERY_VARIABLE else f"reads {name}"
            return f"{_place(config, site)} {what} {own_answer}"
    # Its reads cannot be seen.
    for library in user_code.native_libraries():
        if found := _variable_named_in(library):
            return f"{os.path.basename(library)} may read {found} {own_answer}"
    return None


def look_at_devices(config: pytest.Config, watch: CollectionWatch, variable: str) -> str | None:
    """Where collection counted the devices, or read the variable that selects them."""
    site = watch.looks().get(variable)
    return f"{_place(config, site)} looks at the devices during collection" if site else None


def _variable_named_in(library: str) -> str | None:
    # A library can have hundreds of megabytes, and RANK finds LOCAL_RANK too.
    endings = {"RANK", "WORLD_SIZE"}
    endings |= {name for name in RANK_VARIABLES if not name.endswith(tuple(endings))}
    with contextlib.suppress(OSError, ValueError), open(library, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if content.find(b"getenv") >= 0:
            return next((n for n in sorted(endings) if content.find(f"{n}\0".encode()) >= 0), None)
    return None


def may_have_looked_earlier(watch: CollectionWatch) -> bool:
    """Whether a module that was loaded before this plugin names one of a rank's variables."""
    # torch names them all, and reads none unless it is asked to.
    skipped = {
        *sys.stdlib_module_names,
        *private_pytest.PYTESTS_PACKAGES,
        "torch",
        "pytest_distparallel",
    }
    modules = (name for name in watch.earlier_modules if name.partition(".")[0] not in skipped)
    files = filter(None, (user_code.file_of(sys.modules.get(name)) for name in modules))
    return any(_names_a_variable(file) for file in files if file.endswith(".py"))


def _names_a_variable(source: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(_IN_SOURCE.search(Path(source).read_bytes()))
    return False


def _place(config: pytest.Config, site: Frame) -> str:
    file = os.path.relpath(site.file, config.invocation_params.dir)
    return f"{file.rpartition('-packages/')[2]}:{site.line}"


def initialised_driver() -> str | None:
    """Only a forked child can tell. The fork also has OpenBLAS stop its own, harmless, pool."""
    from pytest_distparallel.compat import private_torch

    accelerator = devices.built_in_accelerator()
    if accelerator is None and not _has_native_threads():
        return None
    child = fork(lambda: int(accelerator is not None and private_torch.is_in_bad_fork(accelerator)))
    return accelerator if os.waitpid(child, 0)[1] else None


def _has_native_threads() -> bool:
    """Whether there are more of the threads that OpenMP and autograd start than Python has."""
    names = proc.thread_names()
    ours = names.get(os.getpid())
    # Threads that a library has named, such as an allocator's, look after their own forks.
    suspects = [n for n in names.values() if n == ours or n.startswith(threads.AUTOGRAD_NAME)]
    return len(suspects) > len(threads.innermost_frames())


NO_FORKS_HERE = "forking is unsafe on macOS"
