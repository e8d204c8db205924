"""Fails a test in which accelerate, Trainer or Lightning runs outside the world."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator

import pytest

from pytest_distparallel.compat import of_frameworks, private_python, private_torch
from pytest_distparallel.compat.originals import functools, os
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.integrations.frameworks import Place, mismatch
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.protocol.stacks import stack_of, users_line
from pytest_distparallel.verdict.rules.names import Rule

_RULE: Rule = "framework-mismatch"


class Frameworks:
    """Checks only during tests. What was set up as a module loaded is checked as it is used."""

    def __init__(self) -> None:
        self.cpu_ranks: int | None = None
        self._spec: RankSpec | None = None
        self.is_checking = False
        self._failure: BaseException | None = None

    def take_place(self, spec: RankSpec) -> None:
        self._spec, self._local_size = spec, int(spec.variables["LOCAL_WORLD_SIZE"])
        self.cpu_ranks = self._local_size if spec.device_type == "cpu" else None

    def begin(self, allow: Collection[str]) -> None:
        """For each of the controller's orders."""
        is_on = self._spec is not None and self._spec.checks != "off"
        self.is_checking, self._failure = is_on and _RULE not in allow, None

    def check(self, read: Callable[[], of_frameworks.Setup]) -> None:
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or not (self.is_checking and self._spec):
            return
        try:
            setup = read()
        except Exception as error:
            text = f"cannot tell whether this version of the framework joined the world: {error!r}"
            warnings.warn(f"{text} [{_RULE}]", stacklevel=3)
            return
        # A test that makes the default group itself may give it any size.
        size = dist.get_world_size() if dist.is_initialized() else self._spec.size
        place = Place(size, self._local_size, self._spec.device_type, self._spec.device_index)
        if found := mismatch(setup, place):
            site = users_line(stack_of(private_python.frame_at(1)))
            line = f"  at {os.path.basename(site.file)}:{site.line}\n" if site else ""
            text = f"{found[0]}\n{line}{found[1]} [{_RULE}]"
            self._failure = self._failure or pytest.fail.Exception(text, pytrace=False)
            self.raise_failure()

    @contextlib.contextmanager
    def despite_handlers(self) -> Iterator[None]:
        """A failure that the test has caught comes out at the end, in place of what came of it."""
        __tracebackhide__ = True
        try:
            yield
        except (Exception, pytest.skip.Exception, pytest.fail.Exception):
            if self._failure is None:
                raise
        self.raise_failure()

    def raise_failure(self) -> None:
        __tracebackhide__ = True
        if self._failure:
            raise self._failure from None


# One, and watching once, though a fork server's ranks inherit it.
_SHARED = Frameworks()


@functools.cache
def _watch() -> None:
    of_frameworks.watch(_SHARED, private_torch.hide_from_compiler)


def bring_into_world(spec: RankSpec) -> Frameworks:
    """Not for another harness's worker, nor for a template that has no place."""
    if spec.is_worker or spec.is_trial:
        return Frameworks()
    _SHARED.take_place(spec)
    _watch()
    return _SHARED
