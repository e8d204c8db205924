"""Starts the interpreters that the run is likely to need, as the pytest process imports torch.

By then a conftest.py has set the variables that it wants torch to see, and a run that never imports
torch starts nothing. The last run of these tests says what is likely, or else the options do.
A wrong guess costs only processor time. Every pytest run imports this.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import pytest

from pytest_distparallel.compat import interception, private_pytest
from pytest_distparallel.launch import rank_variables
from pytest_distparallel.launch.collection_watch import COLLECTION_WATCH
from pytest_distparallel.options import Options

if TYPE_CHECKING:
    from pytest_distparallel.launch.early import EarlyInterpreters
    from pytest_distparallel.launch.keeper import Keeper
    from pytest_distparallel.protocol.specs import RankSpec

_KEY = "distparallel/interpreters"
_RUNS_REMEMBERED = 32
_WORKERS = "pytest_distparallel.adopt.worker_template"
# With these pytest runs no test in this process, or xdist's workers keep the processors busy.
_OTHER_WORK = (
    *("help", "version", "markers", "collectonly", "cacheshow", "showfixtures"),
    *("show_fixtures_per_test", "numprocesses", "tx"),
)


class Need(NamedTuple):
    """An interpreter that leaves a template behind."""

    is_for_workers: bool
    hash_seed: int
    # With 0 it serves all places.
    size: int = 0
    rank: int = 0


class HeadStart:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._pid = config, os.getpid()
        self._run = ""
        self._expected: list[Need] = []
        self._needed: dict[Need, None] = {}
        self._early: EarlyInterpreters | None = None
        self._keeper: Keeper | None = None
        self._waiting = contextlib.ExitStack()
        self._is_possible = False

    def begin(self, options: Options) -> None:
        """Before any conftest.py loads."""
        self._is_possible = _is_possible(self._config, options)
        if not self._is_possible:
            return
        self._run = _name_of_run(self._config, options)
        try:
            self._expected = [
                Need(bool(first), *map(int, rest)) for first, *rest in self._history()[self._run]
            ]
        except (KeyError, OverflowError, TypeError, ValueError):
            self._expected = _guess(self._config, options)
        if not self._expected:
            return
        self._config.add_cleanup(self._end)
        if "torch" in sys.modules:
            self._start("torch")
        else:
            self._waiting.enter_context(interception.watch_imports(self._start))

    def _start(self, module: str) -> None:
        if module != "torch" or os.getpid() != self._pid:
            return
        self._waiting.close()
        from pytest_distparallel.launch.early import EarlyInterpreters

        config = self._config
        environment = rank_variables.environment_for_ranks(config)
        # More than there are processors would only hold up collection.
        needs = self._expected[: len(os.sched_getaffinity(0))]
        wanted = [_start_of(need, environment) for need in needs]
        # Nothing may come out of the suite's `import torch`, even if it has forbidden sockets.
        with config.stash[COLLECTION_WATCH].ignoring(), contextlib.suppress(Exception):
            self._early = EarlyInterpreters()
            self._keeper = self._early.keeper
            self._early.start(wanted, environment, config.invocation_params.dir)

    def _end(self) -> None:
        self.call_off()
        if self._keeper:
            self._keeper.bury()

    @contextlib.contextmanager
    def handing_over(self) -> Iterator[EarlyInterpreters | None]:
        """Around the fork of the host."""
        if not (self._early and self._early.are_fit()):
            self.call_off()
        yield self._early
        if self._early:
            self._early.let_go()
        self._early = None

    def call_off(self) -> None:
        self._waiting.close()
        early, self._early = self._early, None
        if early and os.getpid() == self._pid:
            early.dismiss()

    def note(self, specs: Iterable[RankSpec]) -> None:
        """Of ranks that are about to start."""
        for spec in specs:
            if spec.hash_seed is not None and spec.variation is None and spec.method != "spawn":
                place = (spec.size, spec.rank) if spec.method == "forkserver" else ()
                self._needed[Need(spec.is_worker, spec.hash_seed, *place)] = None

    def remember(self) -> None:
        """After the last test."""
        cache = getattr(self._config, "cache", None)
        if cache and self._is_possible and list(self._needed) != self._expected:
            others = [each for each in self._history().items() if each[0] != self._run]
            runs = [*others, (self._run, list(self._needed))][-_RUNS_REMEMBERED:]
            with warnings.catch_warnings():
                # pytest has said so already if its cache cannot be written.
                warnings.simplefilter("ignore")
                cache.set(_KEY, runs)

    def _history(self) -> dict[str, list[list[int]]]:
        try:
            return dict(private_pytest.read_cache(self._config, _KEY) or ())
        except (TypeError, ValueError):
            return {}


HEAD_START: pytest.StashKey[HeadStart] = pytest.StashKey()


def _is_possible(config: pytest.Config, options: Options) -> bool:
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        return False
    if any(getattr(config.known_args_namespace, name, None) for name in _OTHER_WORK):
        return False
    if "PYTEST_XDIST_WORKER" in os.environ or rank_variables.Torchrun.detect():
        return False
    has_own_seeds = os.environ.get("PYTHONHASHSEED", "").isdecimal() or options.vary
    return not has_own_seeds and options.start_method in (None, "forkserver")


def _name_of_run(config: pytest.Config, options: Options) -> str:
    """The same for runs that select the same tests for the same ranks."""
    typed = config.known_args_namespace
    selection = [getattr(typed, name, None) for name in ("file_or_dir", "keyword", "markexpr")]
    ranks = options.world_size, options.start_method, options.all_tests, options.adopt
    return str(zlib.crc32(ascii([config.invocation_params.dir, selection, ranks]).encode()))


def _guess(config: pytest.Config, options: Options) -> list[Need]:
    """The seeds are those of `start_method.hash_seed`."""
    size = options.world_size
    if options.all_tests or options.start_method:
        return [Need(False, 1 + rank, size, rank) for rank in range(size)] if size else []
    if options.adopt:
        return [Need(True, 1), Need(True, 2)]
    typed = vars(config.known_args_namespace)
    is_asked = any(name.startswith("dist_") and typed[name] for name in typed)
    return [Need(False, 2)] if is_asked and size != 1 else []


def _start_of(need: Need, environment: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Its module, and the variables that it is likely to be given besides these."""
    from pytest_distparallel.devices import FORK_SAFE_VARIABLES
    from pytest_distparallel.launch.early import THREADS
    from pytest_distparallel.launch.processes import COLLECTING

    variables = {"PYTHONHASHSEED": str(need.hash_seed)}
    if need.is_for_workers or need.size:
        defaults = FORK_SAFE_VARIABLES | {THREADS: "1"}
        variables |= {name: environment.get(name, value) for name, value in defaults.items()}
    if need.size and not need.is_for_workers:
        variables |= rank_variables.for_rank(need.rank, need.size, need.rank, need.size, 0, 1)
    return _WORKERS if need.is_for_workers else COLLECTING, variables
