"""`distparallel doctor`: a real pytest session of one test, and an account of its choices."""

from __future__ import annotations

import os
import platform
import sys
import textwrap
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence

import pytest

from pytest_distparallel import devices
from pytest_distparallel.compat import name_check
from pytest_distparallel.devices import Device, Survey
from pytest_distparallel.options import Options
from pytest_distparallel.outcomes import Environment, RunFacts
from pytest_distparallel.wording import simulation_notice

_SESSION = [
    *("--pyargs", f"{__package__}.doctor_trial"),
    *("-qq", "--no-header", "--tb=short", "-o", "dist_timeout=60"),
    # The project's settings apply, but for those that would deselect the test or replace a report.
    *("-k", "", "-m", "", f"--dist-report={os.devnull}"),
]

Row = tuple[str, str]


class _Witness:
    """A pytest plugin that notes what the session found."""

    def __init__(self) -> None:
        self.options: Options | None = None
        self.described: Device | None = None
        self.environment: Environment | None = None
        self.from_ranks: dict[str, list[object]] = defaultdict(list)
        self.passed = False

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.options = Options.read(session.config)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_distparallel_device(self) -> Generator[None, Device | None, Device | None]:
        described = yield
        self.described = described if isinstance(described, Device) else None
        return described

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if facts := RunFacts.of(report):
            self.environment = facts.environment
        if report.when == "call":
            self.passed = report.passed
            for name, value in report.user_properties:
                self.from_ranks[name].append(value)


def doctor(pytest_arguments: Sequence[str]) -> int:
    witness = _Witness()
    status = int(pytest.main([*_SESSION, *pytest_arguments], plugins=[witness]))
    if witness.options is None:
        return status
    _show_private_names()
    _show("Found", _found(witness.options, witness.described))
    if witness.environment is None:
        print("\nNo all-reduce was tried, for the reason given above.")
        return status or 1
    _show("Chosen", choices(witness.environment, witness.options, witness.described))
    _show("On the ranks", ((n, ", ".join(map(str, v))) for n, v in witness.from_ranks.items()))
    if status or not witness.passed:
        print("\nThe all-reduce did not pass, for the reason given above.")
        return status or 1
    print(f"\nThe all-reduce is right at world size {witness.environment.world_size}.")
    if witness.environment.simulated:
        print(f"But {simulation_notice(witness.environment.device)}.")
    return 0


def findings(survey: Survey, described: Device | None) -> Iterator[Row]:
    is_newer = name_check.is_newer_than_tested("torch", survey.torch_version)
    yield "torch", survey.torch_version + ", which is newer than any tested" * is_newer
    if (device := described or survey.accelerator) is None:
        yield "accelerator", "none that this torch can communicate on"
    else:
        count = "shared by all ranks" if device.count is None else f"{device.count} visible"
        yield "accelerator", ", ".join(filter(None, [device.type, device.name, count]))
    served = (f"{name} ({', '.join(types)})" for name, types in sorted(survey.backends.items()))
    yield "backends", ", ".join(served) or "none: this torch has no distributed support"
    if survey.unloaded_backends:
        yield "when named", ", ".join(survey.unloaded_backends)
    yield from survey.extensions()


def choices(chosen: Environment, options: Options, described: Device | None) -> Iterator[Row]:
    def row(name: str, value: object, asked: object, otherwise: str) -> Row:
        return name, f"{value} ({'as asked' if asked else otherwise})"

    if chosen.fallback:
        device = f"a fall-back: {chosen.fallback}"
    elif described:
        device = "from pytest_distparallel_device"
    else:
        device = "there is no accelerator" if chosen.device == "cpu" else "the accelerator"
    yield row("device", chosen.device, options.device, device)
    yield row("backend", chosen.backend, options.backend, f"the default for {chosen.device}")
    shared = chosen.device == "cpu" or chosen.shared_devices or (described and not described.count)
    size = "the default where ranks share a device" if shared else "one rank for each device"
    yield row("world size", chosen.world_size, options.world_size, size)
    if chosen.nodes:
        yield "nodes", f"{chosen.nodes} (as asked, on this one machine)"
    method = chosen.spawn_reason or "nothing loaded so far makes forking unsafe"
    yield row("start method", chosen.start_method, options.start_method, method)


def _found(options: Options, described: Device | None) -> Iterator[Row]:
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    try:
        # No more ranks will be forked, so this may initialise a driver.
        survey = devices.survey_machine(options.device and options.device.rpartition(":")[2])
    except Exception as error:
        yield "torch", f"cannot be asked: {type(error).__name__}: {error}"
    else:
        yield from findings(survey, described)


def _show_private_names() -> None:
    if "torch" not in sys.modules:
        return
    print("\nPrivate names that the plugin relies on")
    for feature in name_check.FEATURES:
        names, problems = name_check.needed_names(feature), name_check.problems(feature)
        found = f"{len(names) - len(problems)} of {len(names)} found"
        listed = " ".join(name.path for name in names)
        print(f"  {feature.title}: {found}")
        print(textwrap.indent("\n".join(problems) or textwrap.fill(listed, 96), "    "))


def _show(title: str, rows: Iterator[Row]) -> None:
    if lines := [f"  {name:14}{text}" for name, text in rows]:
        print(f"\n{title}", *lines, sep="\n")
