"""The --dist-* options, their ini keys and the `world` marker, as validated values."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any

import pytest

from pytest_distparallel.sim.plugin import inherited_name
from pytest_distparallel.verdict.rule_names import parse_rules

MAX_WORLD_SIZE = 256
MAX_VARIATIONS = 1000
DEFAULT_TIMEOUT = 300.0
CHECK_LEVELS = ("default", "all", "off")


def _parse_world_size(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    if not text.isdecimal() or not 1 <= int(text) <= MAX_WORLD_SIZE:
        raise ValueError(f"not a world size; give a number from 1 to {MAX_WORLD_SIZE}, or auto")
    return int(text)


def _parse_nodes(text: str) -> int | None:
    try:
        return _parse_world_size(text)
    except ValueError:
        raise ValueError(
            f"not a number of nodes; give one from 1 to {MAX_WORLD_SIZE}, or auto"
        ) from None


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


def _parse_variations(text: str) -> int:
    if text.lower() == "off":
        return 0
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


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)b|b)?", text.strip().lower())
    if found:
        base = 1024 if found[3] else 1000
        size = float(found[1]) * base ** " kmgt".index(found[2] or " ")
        if 1 <= size < 2**62:
            return int(size)
    raise ValueError("not a size; give one such as 64MiB, 24GiB or 16GB")


def _parse_stall(text: str) -> float | None:
    if text.lower() == "off":
        return None
    return _parse_seconds(text, "give a number of seconds above 0, or off")


def _parse_start_method(text: str) -> str | None:
    if text.lower() not in ("auto", "fork", "forkserver", "spawn"):
        raise ValueError("not a start method; give fork, forkserver, spawn or auto")
    return _parse_name(text)


@dataclass(frozen=True)
class _Option:
    """--dist-NAME on the command line, which wins over dist_NAME in the ini file."""

    name: str
    help: str
    # None for a flag.
    metavar: str | None = None
    parse: Callable[[str], object] = str
    is_list: bool = False
    is_path: bool = False

    @property
    def key(self) -> str:
        return "dist_" + self.name.replace("-", "_")

    def add_to(self, parser: pytest.Parser) -> None:
        group = parser.getgroup("distparallel", "distributed PyTorch tests")
        flag = f"--dist-{self.name}"
        if self.metavar is None:
            group.addoption(flag, action="store_true", help=self.help)
            parser.addini(self.key, self.help, type="bool", default=False)
        elif self.is_list:
            group.addoption(flag, action="append", metavar=self.metavar, help=self.help)
            parser.addini(self.key, self.help, type="args")
        else:
            group.addoption(flag, metavar=self.metavar, help=self.help)
            try:
                parser.addini(self.key, self.help, type=int | float | str, default="")
            except (AssertionError, TypeError, ValueError):
                # Before pytest 9.2 a key has one type, so a number in [tool.pytest] needs quotes.
                parser.addini(self.key, self.help)

    def read(self, config: pytest.Config) -> object:
        """`MISSING` for a value that is given nowhere."""
        typed = self.typed(config)
        given = self.in_ini(config) if typed is None else typed
        if self.metavar is None:
            return given
        ini_file = config.inipath if typed is None else None
        base = ini_file.parent if ini_file else config.invocation_params.dir

        def located(value: Any) -> object:
            return (
                str(base / os.path.expanduser(value))
                if self.is_path and (value or self.is_list)
                else value
            )

        if self.is_list:
            return tuple(map(located, given))
        if not (text := str(given).strip()) and typed is None:
            return MISSING
        try:
            return located(self.parse(text))
        except ValueError as error:
            source = f"ini key {self.key}" if typed is None else f"--dist-{self.name}"
            raise pytest.UsageError(f"{source}={text}: {error}") from None

    def add_argument(self, parser: argparse.ArgumentParser) -> None:
        action = "append" if self.is_list else "store"
        parser.add_argument(
            f"--dist-{self.name}", action=action, metavar=self.metavar, help=self.help
        )

    def from_argument(self, given: Any) -> object:
        """For a command line that is not pytest's. Raises ValueError."""
        if self.is_list:
            return tuple(given)
        try:
            value: Any = self.parse(given.strip())
        except ValueError as error:
            raise ValueError(f"--dist-{self.name}={given}: {error}") from None
        return os.path.abspath(os.path.expanduser(value)) if self.is_path else value

    def typed(self, config: pytest.Config) -> Any:
        # known_args_namespace is ready before conftest files load, which --dist-all needs.
        value = getattr(config.known_args_namespace, self.key, None)
        if value is None or value is False:
            value = getattr(config.option, self.key, None)
        return None if value is False else value

    def in_ini(self, config: pytest.Config) -> Any:
        try:
            return config.getini(self.key)
        except (TypeError, ValueError, pytest.UsageError) as error:
            raise pytest.UsageError(f"ini key {self.key}: {error}") from None


class _Rules(_Option):
    def read(self, config: pytest.Config) -> object:
        """Those of the ini file and of the command line add up, as a marker's do."""
        given = {
            f"--dist-{self.name}": self.typed(config),
            f"ini key {self.key}": self.in_ini(config),
        }
        rules: set[str] = set()
        for source, texts in given.items():
            try:
                rules |= parse_rules(text.strip(",") for text in texts or ())
            except ValueError as error:
                raise pytest.UsageError(f"{source}: {error}") from None
        return tuple(sorted(rules))

    def from_argument(self, given: Any) -> object:
        try:
            return tuple(sorted(parse_rules(text.strip(",") for text in given)))
        except ValueError as error:
            raise ValueError(f"--dist-{self.name}: {error}") from None


def _value(
    name: str,
    metavar: str,
    parse: Callable[[str], object],
    help: str,
    default: object = None,
    is_path: bool = False,
) -> Any:
    return field(
        default=default, metadata={_Option: _Option(name, help, metavar, parse, is_path=is_path)}
    )


def _flag(name: str, help: str) -> Any:
    return field(default=False, metadata={_Option: _Option(name, help)})


def _list(
    name: str, metavar: str, help: str, kind: type[_Option] = _Option, is_path: bool = False
) -> Any:
    return field(
        default=(), metadata={_Option: kind(name, help, metavar, is_list=True, is_path=is_path)}
    )


@dataclass(frozen=True)
class Options:
    """One field makes an option and its ini key. Every rank gets them all, as JSON.

    None stands for `auto`, or for `off` in the case of `stall`.
    """

    world_size: int | None = _value(
        "world-size",
        "N",
        _parse_world_size,
        "the default number of ranks, and a cap: tests that need more are skipped "
        "(default auto: every accelerator; on CPU 4, and a test may ask for more)",
    )
    nodes: int | None = _value(
        "nodes",
        "N",
        _parse_nodes,
        "lay the ranks out as N nodes, each with its own local ranks and devices "
        "(default auto: one for each machine)",
    )
    device: str | None = _value(
        "device",
        "TYPE",
        _parse_name,
        "cpu, cuda, xpu, a registered type, or a simulated one: sim:cuda, sim:xpu or sim "
        "(default auto)",
    )
    backend: str | None = _value(
        "backend",
        "NAME",
        _parse_name,
        "the process group backend (default auto: torch's for the device)",
    )
    memory: int | None = _value(
        "memory", "SIZE", _parse_size, "each simulated device's capacity (default 80GiB)"
    )
    timeout: float | None = _value(
        "timeout",
        "SECONDS",
        _parse_seconds,
        f"the deadline of each test (default {DEFAULT_TIMEOUT:g})",
    )
    stall: float | None = _value(
        "stall",
        "SECONDS",
        _parse_stall,
        "how long a provable deadlock stands before it fails, or off (default 1)",
        default=1.0,
    )
    start_method: str | None = _value(
        "start-method", "METHOD", _parse_start_method, "fork, forkserver or spawn (default auto)"
    )
    checks: str | None = _value(
        "checks",
        "LEVEL",
        _parse_level,
        "default: deadlocks, disagreements and races; all: also what is right here and wrong on a "
        "cluster; off: stock torch (a simulated device defaults to all)",
    )
    # With 0 each test runs once, with no schedule.
    vary: int = _value(
        "vary",
        "N",
        _parse_variations,
        "run each test N times, on ranks that differ in seeds and hash order, and take turns",
        default=0,
    )
    seed: int = _value(
        "seed",
        "S",
        _parse_seed,
        "the seed of the first variation, as a failure prints it (default 0)",
        default=0,
    )
    trace: str | None = _value(
        "trace",
        "FOLDER",
        _parse_folder,
        "write a Chrome trace of each test's calls and waits",
        is_path=True,
    )
    report: str | None = _value("report", "FILE", str, "write the run as JSON", is_path=True)
    strict: bool = _flag(
        "strict", "fail on a fall-back to CPU, a skip for lack of ranks or a stale known failure"
    )
    share_devices: bool = _flag(
        "share-devices", "let ranks share accelerators, so that one GPU runs a world of several"
    )
    isolate: bool = _flag("isolate", "give every test ranks of its own")
    all_tests: bool = _flag(
        "all", "run every test on the ranks, for a suite written for `torchrun -m pytest`"
    )
    adopt: bool = _flag(
        "adopt",
        "run the workers of mp.spawn, and of PyTorch's and DeepSpeed's test classes, on ranks, "
        "and watch those of any other launcher",
    )
    allow: Sequence[str] = _list(
        "allow", "RULE", "turn off the rule whose name ends a finding (repeatable)", _Rules
    )
    idle_threads: Sequence[str] = _list(
        "idle-thread",
        "NAME",
        "threads so named never end a rank's wait, and so prevent no proof of a deadlock "
        "(* is any text; repeatable)",
    )
    bookkeepers: Sequence[str] = _list(
        "bookkeeper",
        "PLUGIN",
        "call this plugin's runtest hooks in the pytest process, not on the ranks (repeatable)",
    )
    imports: Sequence[str] = _list(
        "import", "MODULE", "import a module before ranks start (repeatable)"
    )
    known_failures: Sequence[str] = _list(
        "known-failures", "FILE", "expected failures and skips, in TOML (repeatable)", is_path=True
    )

    @classmethod
    def read(cls, config: pytest.Config) -> Options:
        values = {each.name: each.metadata[_Option].read(config) for each in fields(cls)}
        given = {name: value for name, value in values.items() if value is not MISSING}
        try:
            return cls._of(given)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser, helps: Mapping[str, str]) -> None:
        """Those of these fields, for a command line that is not pytest's."""
        for each in fields(cls):
            if each.name in helps:
                option = each.metadata[_Option]
                replace(option, help=helps[each.name] or option.help).add_argument(parser)

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Options:
        """Raises ValueError."""
        options, typed = {f.name: f.metadata[_Option] for f in fields(cls)}, vars(arguments)
        given = {name: each for name, each in options.items() if typed.get(each.key) is not None}
        return cls._of({name: each.from_argument(typed[each.key]) for name, each in given.items()})

    @classmethod
    def _of(cls, given: dict[str, Any]) -> Options:
        if given.get("trace") and given.get("checks") == "off":
            raise ValueError(
                "--dist-trace needs the ranks' calls, which --dist-checks=off leaves unseen"
            )
        size, nodes = given.get("world_size"), given.get("nodes")
        if size and nodes and size % nodes:
            raise ValueError(
                f"--dist-nodes={nodes} does not divide --dist-world-size={size}: nodes have "
                f"equal numbers of ranks, so give a world size that is a multiple of {nodes}"
            )
        if "seed" in given:
            given.setdefault("vary", 1)
        # A simulated device that this process has inherited must not pass for hardware.
        inherited = inherited_name()
        if inherited and given.get("device") in (None, inherited.partition(":")[2]):
            given["device"] = inherited
        return cls(**given)


def add_options(parser: pytest.Parser) -> None:
    for each in fields(Options):
        each.metadata[_Option].add_to(parser)


MARKER_SIGNATURE = (
    "world(*sizes, min_size=1, init_process_group=True, isolate=False, timeout=None, checks=None, "
    "may_die=(), allow=(), memory=None, nodes=None)"
)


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
    memory: int | None = None
    nodes: int | None = None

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
        _check_nodes_in_marker(demand.nodes, demand.sizes)
        allow, memory = _rules_in_marker(demand.allow), _size_in_marker(demand.memory)
        return replace(demand, allow=allow, memory=memory)


def _check_nodes_in_marker(nodes: object, sizes: Sequence[int]) -> None:
    if nodes is None:
        return
    if type(nodes) is not int or not 1 <= nodes <= MAX_WORLD_SIZE:
        raise MarkerError(
            f"the world marker got nodes={nodes!r}: give a number from 1 to {MAX_WORLD_SIZE}"
        )
    if uneven := [size for size in sizes if size % nodes]:
        raise MarkerError(
            f"the world marker asks for size {uneven[0]} and for nodes={nodes}: "
            f"give sizes that are multiples of {nodes}"
        )


def _size_in_marker(given: object) -> int | None:
    try:
        return None if given is None else _parse_size(str(given))
    except ValueError as error:
        raise MarkerError(f"the world marker got memory={given!r}: {error}") from None


def _rules_in_marker(given: object) -> frozenset[str]:
    names = given if isinstance(given, list | tuple | set | frozenset) else [given]
    try:
        if not all(isinstance(name, str) for name in names):
            raise ValueError('give a list of rules, as in allow=["tags"]')
        return parse_rules(map(str, names))
    except ValueError as error:
        raise MarkerError(f"the world marker got allow={given!r}: {error}") from None
