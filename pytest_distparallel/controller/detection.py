"""Looks at this machine and this process, without initialising a driver here.

Devices are counted in a throwaway process. If a fork cannot count them and a new interpreter can,
some library has started the driver without torch's knowledge, and ranks are spawned.
"""

from __future__ import annotations

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence, Set
from dataclasses import asdict, replace
from typing import Any

import pytest

from pytest_distparallel import devices
from pytest_distparallel.compat import name_check
from pytest_distparallel.controller.loading import loaded_device
from pytest_distparallel.devices import Device, Selection, Survey
from pytest_distparallel.launch import fork_safety
from pytest_distparallel.launch.collection_watch import RANK_VARIABLES, CollectionWatch
from pytest_distparallel.launch.processes import fork, python_command
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.options import Options
from pytest_distparallel.protocol import lifetime, proc
from pytest_distparallel.protocol.specs import Hazards
from pytest_distparallel.wording import describe_exit

_SURVEY_PATIENCE = 300


def import_requirements(config: pytest.Config, options: Options) -> None:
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
    name_check.require(name_check.RANKS, pytest.UsageError)
    if options.imports and str(config.invocation_params.dir) not in sys.path:
        sys.path.append(str(config.invocation_params.dir))
    for module in options.imports:
        try:
            importlib.import_module(module)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise pytest.UsageError(
                f"--dist-import={module}: {cause}; give a module that Python can import"
            ) from None
    _load_backends(options.backend)


def check_names(options: Options, levels: Set[str]) -> list[str]:
    """For a run with these levels of checks. Gives the problems with which it can go on."""
    is_used = {
        name_check.CHECKS: bool(levels - {"off"}),
        name_check.FSDP: bool(levels - {"off"}),
        name_check.DTENSOR: True,
        name_check.ADOPTION: options.adopt,
    }
    used = [feature for feature in is_used if is_used[feature]]
    for feature in used:
        if options.strict or not feature.fallback:
            name_check.require(feature, pytest.UsageError)
    return [problem for feature in used for problem in name_check.problems(feature)[:1]]


def _load_backends(backend: str | None) -> None:
    try:
        devices.load_backends(backend)
    except devices.DeviceError as error:
        raise pytest.UsageError(f"{error}; repair its package, or change --dist-backend") from None


def select_device(config: pytest.Config, options: Options, torchrun: Torchrun | None) -> Selection:
    described = config.hook.pytest_distparallel_device(name=options.device or "auto", config=config)
    if described is not None and not isinstance(described, Device):
        raise pytest.UsageError(
            f"pytest_distparallel_device returned {described!r}: return a Device or None"
        )
    loaded = loaded_device(config)
    if described is None and loaded and loaded.torch_type:
        survey = _survey(replace(options, device=loaded.torch_type))
        if survey.accelerator:
            survey = replace(survey, accelerator=loaded.as_detected(survey.accelerator))
    elif described is None:
        survey = _survey(options)
    else:
        _load_backends(described.backend)
        # Only the backends are wanted, and listing them touches no driver.
        survey = replace(devices.survey_machine("cpu"), accelerator=described)
    size = options.world_size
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
            survey, options.device, options.backend, size, here, options.share_devices
        )
    except devices.DeviceError as error:
        raise pytest.UsageError(str(error)) from None
    if selection.fallback and options.strict:
        raise pytest.UsageError(
            f"--dist-strict forbids the fall-back to CPU: {selection.fallback}; "
            "fix that, or pass --dist-device=cpu"
        )
    return selection


def find_hazards(
    config: pytest.Config, options: Options, watch: CollectionWatch, selection: Selection
) -> Hazards:
    added = config.hook.pytest_distparallel_rank_environment(
        rank=0, size=selection.world_size, local_rank=0, device=selection.device
    )
    found = fork_safety.find_hazards(config, watch, RANK_VARIABLES.union(*added))
    if selection.is_lost_in_forks:
        return replace(
            found, unworkable=f"collection initialised the {selection.device.type} driver"
        )
    if options.all_tests and Torchrun.detect() is None:
        posed = "--dist-all gives each rank its variables before conftest.py loads"
        return replace(found, needs_new_process=posed)
    if options.vary:
        return replace(found, needs_new_process="--dist-vary gives each rank its own hash seed")
    return found


def _survey(options: Options) -> Survey:
    named = options.device
    if named == "cpu" or (named is None and devices.built_in_accelerator() is None):
        return devices.survey_machine(named)
    may_fork = not (fork_safety.has_no_forks() or fork_safety.initialised_driver())
    found = _survey_elsewhere(options, may_fork)
    # Another library can start the driver without torch's knowledge, which spoils it for a fork.
    if may_fork and (isinstance(found, str) or _misses_a_loaded_driver(found)):
        afresh = _survey_elsewhere(options, may_fork=False)
        if isinstance(afresh, Survey) and afresh.accelerator and afresh.accelerator.count:
            return replace(afresh, lost_in_forks=afresh.accelerator.type)
    if isinstance(found, str):
        raise pytest.UsageError(
            f"looking for devices failed: {found}; check the driver, or pass --dist-device=cpu"
        )
    return found


def _misses_a_loaded_driver(survey: Survey) -> bool:
    device = survey.accelerator
    libraries = devices.DRIVER_LIBRARIES.get(device.type, ()) if device and not device.count else ()
    maps = proc.memory_maps() if libraries else ()
    return any(f"/{name}" in each.file for each in maps for name in libraries)


def _survey_elsewhere(options: Options, may_fork: bool) -> Survey | str:
    """Or what went wrong."""
    with tempfile.TemporaryFile("w+") as answer:
        arguments = options.device, options.backend, options.imports, answer.fileno()
        if may_fork:
            child = fork(lambda: main(*arguments))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        else:
            command = python_command(__name__, sys.path, *arguments)
            status = subprocess.run(command, pass_fds=[answer.fileno()], check=False).returncode
        answer.seek(0)
        fields = json.loads(answer.read() or "{}")
    if status != 0 or "error" in fields:
        return str(fields.get("error") or describe_exit(status))
    accelerator = fields.pop("accelerator")
    return Survey(accelerator=accelerator and Device(**accelerator), **fields)


def main(named: str | None, backend: str | None, imports: Sequence[str], descriptor: int) -> int:
    """The throwaway process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SURVEY_PATIENCE)
    lifetime.die_with(os.getppid())
    fields: dict[str, Any]
    try:
        for module in imports:
            importlib.import_module(module)
        devices.load_backends(backend)
        fields = asdict(devices.survey_machine(named))
    except Exception as error:
        fields = {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}
    os.write(descriptor, json.dumps(fields, default=sorted).encode())
    return 0
