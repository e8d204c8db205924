"""Fails a test in which accelerate, Trainer or Lightning runs outside the world."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import astuple
from typing import Any

import pytest

from pytest_distparallel.compat import private_python
from pytest_distparallel.compat.originals import functools, os
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.torch_originals import dist, torch
from pytest_distparallel.integrations.frameworks.mismatch import Place, Setup, mismatch
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.protocol.stacks import stack_of, users_line
from pytest_distparallel.verdict.rule_names import Rule

PATCH = Patch(
    Where.LIBRARIES,
    "accelerate's state classes, and Lightning's `Trainer` and `Fabric`",
    "They join the world, or the test fails",
)

_RULE: Rule = "framework-mismatch"


class Frameworks:
    """Checks only during tests. What was set up as a module loaded is checked as it is used."""

    def __init__(self) -> None:
        # How many ranks this machine has, if they are on CPU.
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

    def check(self, read: Callable[[], Setup]) -> None:
        """A framework has been set up, or is being used."""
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


# A global, since torch.compile traces the patches and cannot take such an object from a closure.
OBSERVER = Frameworks()

# The `Setup` as it was made, since a test may mock it later. Kept in the framework's own state, to
# be copied and put back with it, and as a plain tuple for pickles. Empty while there is none.
# For a version that cannot be read, it is the error's text.
SETUP = "_distparallel_setup"


def record(state: dict[str, Any], read: Callable[[], Setup]) -> None:
    state[SETUP] = ()
    try:
        state[SETUP] = astuple(read())
    except Exception as error:
        state[SETUP] = repr(error)


def restored(recorded: tuple[Any, ...] | str) -> Setup:
    if isinstance(recorded, str):
        raise LookupError(recorded)
    return Setup(*recorded)


def check_record(state: dict[str, Any]) -> None:
    __tracebackhide__ = True
    if recorded := state.get(SETUP):
        OBSERVER.check(lambda: restored(recorded))


def before_use(cls: Any, names: Iterable[str], check: Callable[[Any], None]) -> None:
    """Of those methods and properties that the class has."""

    def checked(function: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            check(owner)
            return function(owner, *arguments, **keywords)

        return call

    for name in vars(cls).keys() & names:
        member = getattr(cls, name)
        is_property = isinstance(member, property)
        watched = member.getter(checked(member.fget)) if is_property else checked(member)
        PATCH.set(cls, name, watched)
