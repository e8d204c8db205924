"""Options, ini keys and the `world` marker, as validated values."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_distparallel.verdict.rules.names import parse_rules

MAX_WORLD_SIZE = 256
MAX_VARIATIONS = 1000
DEFAULT_TIMEOUT = 300.0
CHECK_LEVELS = ("default", "all", "off")
MARKER_SIGNATURE = (
    "world(*sizes, min_size=1, init_process_group=True, isolate=False, timeout=None, checks=None, "
    "may_die=(), allow=())"
)

T = TypeVar("T")

_VALUES = {
    "world-size": (
        "N",
        "the default number of ranks, and a cap: tests that need more are skipped "
        "(default auto: every accelerator, or 4 with no cap on CPU)",
    ),
    "device": ("TYPE", "cpu, cuda, xpu, sim (simulated) or a registered type (default auto)"),
    "backend": ("NAME", "the process group backend (default auto: torch's for the device)"),
    "timeout": ("SECONDS", f"the deadline of each test (default {DEFAULT_TIMEOUT:g})"),
    "stall": ("SECONDS", "how long a provable deadlock stands before it fails, or off (default 1)"),
    "start-method": ("METHOD", "fork, forkserver or spawn (default auto)"),
    "checks": (
        "LEVEL",
        "default: deadlocks, disagreements and races; all: also what is right here and wrong on a "
        "cluster; off: stock torch (a simulated device defaults to all)",
    ),
    "vary": ("N", "run each test N times, on ranks that differ in seeds, hash order and timing"),
    "seed": ("S", "the seed of the first variation, as a failure prints it (default 0)"),
    "trace": ("FOLDER", "write a Chrome trace of each test's calls and waits"),
    "report": ("FILE", "write the run as JSON"),
}
_FLAGS = {
    "strict": "fail on a fall-back to CPU, a skip for lack of ranks or a stale known failure",
    "share-devices": "let ranks share accelerators, so that one GPU runs a world of several",
    "isolate": "give every test ranks of its own",
    "all": "run every test on the ranks, for a suite written for `torchrun -m pytest`",
    "adopt": "run the workers of mp.spawn, and of PyTorch's and DeepSpeed's test classes, on ranks",
}
_LISTS = {
    "allow": ("RULE", "turn off the rule whose name ends a finding (repeatable)"),
    "idle-thread": (
        "NAME",
        "threads so named never end a rank's wait, and so prevent no proof of a deadlock "
        "(* is any text; repeatable)",
    ),
    "bookkeeper": (
        "PLUGIN",
        "call this plugin's runtest hooks in the pytest process, not on the ranks (repeatable)",
    ),
    "import": ("MODULE", "import a module before ranks start (repeatable)"),
    "known-failures": ("FILE", "expected failures and skips, in TOML (repeatable)"),
}


def _key(name: str) -> str:
    return "dist_" + name.replace("-", "_")


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("distparallel", "distributed PyTorch tests")
    for name, (metavar, help) in _VALUES.items():
        group.addoption(f"--dist-{name}", metavar=metavar, help=help)
        try:
            parser.addini(_key(name), help, type=int | float | str, default="")
        except (AssertionError, TypeError, ValueError):
            # Before pytest 9.2 a key has one type, so a number in [tool.pytest] needs quotes.
            parser.addini(_key(name), help)
    for name, help in _FLAGS.items():
        group.addoption(f"--dist-{name}", action="store_true", help=help)
        parser.addini(_key(name), help, type="bool", default=False)
    for name, (metavar, help) in _LISTS.items():
        group.addoption(f"--dist-{name}", action="append", metavar=metavar, help=help)
        parser.addini(_key(name), help, type="args")


@dataclass(frozen=True)
class Options:
    """The run's options. None stands for `auto`, or for `off` in the case of `stall`."""

    world_size: int | None = None
    device: str | None = None
    backend: str | None = None
    timeout: float | None = None
    stall: float | None = 1.0
    start_method: str | None = None
    strict: bool = False
    share_devices: bool = False
    isolate: bool = False
    all_tests: bool = False
    adopt: bool = False
    imports: tuple[str, ...] = ()
    known_failures: tuple[Path, ...] = ()
    report: Path | None = None
    checks: str | None = None
    # How many variations of each test to run; with 0 it runs once, with no delays.
    vary: int = 0
    seed: int = 0
    trace: Path | None = None
    bookkeepers: tuple[str, ...] = ()
    allow: frozenset[str] = frozenset()
    idle_threads: tuple[str, ...] = ()

    @classmethod
    def read(cls, config: pytest.Config) -> Options:
        source = _Source(config)
        report = source.value("report", str, None)
        trace = source.value("trace", _parse_folder, None)
        checks = source.value("checks", _parse_level, None)
        if trace and checks == "off":
            raise pytest.UsageError(
                "--dist-trace needs the ranks' calls, which --dist-checks=off leaves unseen"
            )
        seed = source.value("seed", _parse_seed, None)
        return cls(
            world_size=source.value("world-size", _parse_world_size, None),
            device=source.value("device", _parse_name, None),
            backend=source.value("backend", _parse_name, None),
            timeout=source.value("timeout", _parse_seconds, None),
            stall=source.value("stall", _parse_stall, 1.0),
            start_method=source.value("start-method", _parse_start_method, None),
            strict=source.raw("strict"),
            share_devices=source.raw("share-devices"),
            isolate=source.raw("isolate"),
            all_tests=source.raw("all"),
            adopt=source.raw("adopt"),
            imports=tuple(source.raw("import")),
            known_failures=tuple(
                source.path("known-failures", text) for text in source.raw("known-failures")
            ),
            report=source.path("report", report) if report else None,
            checks=checks,
            vary=source.value("vary", _parse_variations, int(seed is not None)) or 0,
            seed=seed or 0,
            trace=source.path("trace", trace) if trace else None,
            bookkeepers=tuple(source.raw("bookkeeper")),
            allow=source.rules("allow"),
            idle_threads=tuple(source.raw("idle-thread")),
        )


class _Source:
    """Looks an option up on the command line, then in the ini file."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def _typed(self, name: str) -> Any:
        # known_args_namespace is ready before conftest files load, which --dist-all needs.
        value = getattr(self._config.known_args_namespace, _key(name), None)
        if value is None or value is False:
            value = getattr(self._config.option, _key(name), None)
        return None if value is False else value

    def raw(self, name: str) -> Any:
        typed = self._typed(name)
        return self._ini(name) if typed is None else typed

    def _ini(self, name: str) -> Any:
        try:
            return self._config.getini(_key(name))
        except (TypeError, ValueError, pytest.UsageError) as error:
            raise pytest.UsageError(f"ini key {_key(name)}: {error}") from None

    def value(self, name: str, parse: Callable[[str], T | None], default: T | None) -> T | None:
        text, typed = str(self.raw(name)).strip(), self._typed(name) is not None
        if not text and not typed:
            return default
        try:
            return parse(text)
        except ValueError as error:
            source = f"--dist-{name}" if typed else f"ini key {_key(name)}"
            raise pytest.UsageError(f"{source}={text}: {error}") from None

    def rules(self, name: str) -> frozenset[str]:
        """Those of the ini file and of the command line add up, as a marker's do."""
        given = {f"--dist-{name}": self._typed(name), f"ini key {_key(name)}": self._ini(name)}
        rules: frozenset[str] = frozenset()
        for source, texts in given.items():
            try:
                rules |= parse_rules(text.strip(",") for text in texts or ())
            except ValueError as error:
                raise pytest.UsageError(f"{source}: {error}") from None
        return rules

    def path(self, name: str, text: str) -> Path:
        config = self._config
        from_ini = self._typed(name) is None and config.inipath is not None
        base = (
            config.inipath.parent if from_ini and config.inipath else config.invocation_params.dir
        )
        return base / os.path.expanduser(text)


def _parse_world_size(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    if not text.isdecimal() or not 1 <= int(text) <= MAX_WORLD_SIZE:
        raise ValueError(f"not a world size; give a number from 1 to {MAX_WORLD_SIZE}, or auto")
    return int(text)


def _parse_name(text: str) -> str | None:
    if not text:
        raise ValueError("the name is empty; give one, or auto")
    return None if text.lower() == "auto" else text.lower()


def _parse_folder(text: str) -> str:
    if not text:
        raise ValueError("the name is empty; give a folder")
    return text


def _parse_level(text: str) -> str:
    if text.lower() not in CHECK_LEVELS:
        raise ValueError("not a level; give default, all or off")
    return text.lower()


def _parse_variations(text: str) -> int | None:
    if text.lower() == "off":
        return None
    if not text.isdecimal() or not 1 <= int(text) <= MAX_VARIATIONS:
        raise ValueError(f"not a number of runs; give one from 1 to {MAX_VARIATIONS}, or off")
    return int(text)


def _parse_seed(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("not a seed; give a whole number, 0 or more")
    return int(text)


def _parse_seconds(text: str, remedy: str = "give a number of seconds above 0") -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"not a duration; {remedy}")
    return seconds


def _parse_stall(text: str) -> float | None:
    if text.lower() == "off":
        return None
    return _parse_seconds(text, "give a number of seconds above 0, or off")


def _parse_start_method(text: str) -> str | None:
    if text.lower() not in ("auto", "fork", "forkserver", "spawn"):
        raise ValueError("not a start method; give fork, forkserver, spawn or auto")
    return _parse_name(text)


class MarkerError(ValueError):
    """A `world` marker that cannot be honoured."""


@dataclass(frozen=True)
class Demand:
    """What a test asks of its ranks. No size means the run's world size."""

    sizes: tuple[int, ...] = ()
    min_size: int = 1
    init_process_group: bool = True
    isolate: bool = False
    timeout: float | None = None
    checks: str | None = None
    may_die: Collection[int] = ()
    allow: Collection[str] = ()

    @classmethod
    def from_marker(cls, marker: pytest.Mark) -> Demand:
        for name in marker.kwargs:
            if name == "sizes" or name not in cls.__dataclass_fields__:
                raise MarkerError(f"the world marker takes no {name}=: use {MARKER_SIGNATURE}")
        demand = cls(tuple(marker.args), **marker.kwargs)
        for size in (*demand.sizes, demand.min_size):
            if type(size) is not int or not 1 <= size <= MAX_WORLD_SIZE:
                raise MarkerError(
                    f"the world marker got {size!r} for a size: "
                    f"give numbers from 1 to {MAX_WORLD_SIZE}, as in world(2, 4)"
                )
        if len(set(demand.sizes)) < len(demand.sizes):
            raise MarkerError(f"the world marker repeats a size in {demand.sizes}: give each once")
        if demand.sizes and min(demand.sizes) < demand.min_size:
            raise MarkerError(
                f"the world marker asks for size {min(demand.sizes)} and for "
                f"min_size={demand.min_size}: drop one of them"
            )
        for name in ("init_process_group", "isolate"):
            if type(value := getattr(demand, name)) is not bool:
                raise MarkerError(f"the world marker got {name}={value!r}: give True or False")
        timeout = demand.timeout
        if timeout is not None and (
            type(timeout) not in (int, float) or not 0 < timeout < math.inf
        ):
            raise MarkerError(
                f"the world marker got timeout={timeout!r}: give a number of seconds above 0"
            )
        if demand.checks not in (None, *CHECK_LEVELS):
            raise MarkerError(
                f'the world marker got checks={demand.checks!r}: give "default", "all" or "off"'
            )
        ranks = demand.may_die
        is_listed = isinstance(ranks, list | tuple | set | frozenset | range)
        if not is_listed or any(type(rank) is not int or rank < 0 for rank in ranks):
            raise MarkerError(
                f"the world marker got may_die={ranks!r}: give a list of ranks, as in may_die=[1]"
            )
        return replace(demand, allow=_rules_in_marker(demand.allow))


def _rules_in_marker(given: object) -> frozenset[str]:
    names = given if isinstance(given, list | tuple | set | frozenset) else [given]
    try:
        if not all(isinstance(name, str) for name in names):
            raise ValueError('give a list of rules, as in allow=["tags"]')
        return parse_rules(map(str, names))
    except ValueError as error:
        raise MarkerError(f"the world marker got allow={given!r}: {error}") from None
