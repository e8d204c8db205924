"""Looks at this machine and this process, without initialising a driver here."""

from __future__ import annotations

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from typing import Any

import pytest

from pytest_distparallel import devices
from pytest_distparallel.controller.early_reads import find_early_read
from pytest_distparallel.devices import Device, Selection, Survey
from pytest_distparallel.host.import_watch import ImportWatch, Read
from pytest_distparallel.host.methods import Hazards
from pytest_distparallel.host.sharing import shared_by_fork
from pytest_distparallel.host.spawn import python_command
from pytest_distparallel.internals import of_start_up
from pytest_distparallel.rank import threads
from pytest_distparallel.settings import Settings
from pytest_distparallel.verdict.wording import describe_exit
from pytest_distparallel.wire import lifetime
from pytest_distparallel.wire.rank_variables import Torchrun

_SURVEY_PATIENCE = 300


def import_requirements(config: pytest.Config, settings: Settings) -> None:
    try:
        import torch.distributed
    except ImportError as error:
        raise pytest.UsageError(
            f"distributed tests need torch, which cannot be imported ({error}): pip install torch"
        ) from None
    if not torch.distributed.is_available() or not hasattr(torch, "accelerator"):
        raise pytest.UsageError(
            f"torch {torch.__version__} will not do: "
            "install torch 2.8 or later, built with torch.distributed"
        )
    if settings.imports and str(config.invocation_params.dir) not in sys.path:
        sys.path.append(str(config.invocation_params.dir))
    for module in settings.imports:
        try:
            importlib.import_module(module)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise pytest.UsageError(
                f"--dist-import={module}: {cause}; give a module that Python can import"
            ) from None


def select_device(
    config: pytest.Config, settings: Settings, torchrun: Torchrun | None
) -> Selection:
    described = config.hook.pytest_distparallel_device(
        name=settings.device or "auto", config=config
    )
    if described is not None and not isinstance(described, Device):
        raise pytest.UsageError(
            f"pytest_distparallel_device returned {described!r}: return a Device or None"
        )
    if described is None:
        survey = _survey(settings)
    else:
        # Only the backends are wanted, and listing them touches no driver.
        survey = replace(devices.survey_machine("cpu"), accelerator=described)
    size = settings.world_size
    if torchrun and (size or 0) > torchrun.size:
        raise pytest.UsageError(
            f"--dist-world-size={size}: torchrun started only {torchrun.size} processes; "
            "start more, or leave the option out"
        )
    if torchrun:
        size = size or torchrun.size
    here = min(torchrun.local_size, size) if torchrun and size else None
    try:
        selection = devices.select(
            survey, settings.device, settings.backend, size, here, settings.share_devices
        )
    except devices.DeviceError as error:
        raise pytest.UsageError(str(error)) from None
    if selection.fallback and settings.strict:
        raise pytest.UsageError(
            f"--dist-strict forbids the fall-back to CPU: {selection.fallback}; "
            "fix that, or pass --dist-device=cpu"
        )
    return selection


def find_hazards(config: pytest.Config, settings: Settings, watch: ImportWatch) -> Hazards:
    import torch
    import torch.distributed as dist

    def place(read: Read | None) -> tuple[str, str] | None:
        return read and (
            read[0],
            f"{os.path.relpath(read[1], config.invocation_params.dir)}:{read[2]}",
        )

    read = place(watch.first_read)
    if sys.platform == "darwin" or settings.all_tests:
        return Hazards(sys.platform, variable_read=read, all_tests=settings.all_tests)
    driver = _initialised_driver()
    # Merely asking for a device counts, as torch's test helpers do. With none, no harm is done.
    if driver and not torch.get_device_module(driver).is_available():
        driver = None
    # Progress bars work without their monitor.
    started = [
        t.name for t in watch.threads_from_imports() if not of_start_up.is_progress_monitor(t)
    ]
    hazards = Hazards(
        sys.platform,
        driver,
        _has_native_threads(),
        dist.is_initialized(),
        read,
        thread=min(started, default=None),
        shared=next(shared_by_fork(watch.files_from_imports()), None),
    )
    # The last search can cost a process, so it is made only when the choice depends on it.
    if hazards.first() or settings.start_method == "spawn":
        return hazards
    return replace(hazards, variable_read=place(find_early_read(config, watch.earlier_modules)))


def _initialised_driver() -> str | None:
    """Only a forked child can tell. The fork also has OpenBLAS stop its own, harmless, pool."""
    from pytest_distparallel.host.fork import fork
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


def _survey(settings: Settings) -> Survey:
    named = settings.device
    if named == "cpu" or (named is None and devices.built_in_accelerator() is None):
        return devices.survey_machine(named)
    with tempfile.TemporaryFile("w+") as answer:
        if sys.platform == "darwin" or _initialised_driver():
            command = python_command(__name__, sys.path, named, settings.imports, answer.fileno())
            status = subprocess.run(command, pass_fds=[answer.fileno()], check=False).returncode
        else:
            from pytest_distparallel.host.fork import fork

            child = fork(lambda: main(named, (), answer.fileno()))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        answer.seek(0)
        fields = json.loads(answer.read() or "{}")
    if status != 0 or "error" in fields:
        cause = fields.get("error") or describe_exit(status)
        raise pytest.UsageError(
            f"looking for devices failed: {cause}; check the driver, or pass --dist-device=cpu"
        )
    accelerator = fields.pop("accelerator")
    return Survey(accelerator=accelerator and Device(**accelerator), **fields)


def main(named: str | None, imports: tuple[str, ...], descriptor: int) -> int:
    """The throwaway process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SURVEY_PATIENCE)
    lifetime.die_with(os.getppid())
    fields: dict[str, Any]
    try:
        for module in imports:
            importlib.import_module(module)
        fields = asdict(devices.survey_machine(named))
    except Exception as error:
        fields = {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}
    os.write(descriptor, json.dumps(fields, default=sorted).encode())
    return 0
