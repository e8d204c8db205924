"""Process groups that are written in Python, whose calls never reach the dispatcher."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from pytest_distparallel.comms.operators import OPERATORS
from pytest_distparallel.compat.originals import functools
from pytest_distparallel.compat.torch_originals import dist

# Each method's name, but for its underscores, begins with one of these.
_KINDS = sorted({name for name, _ in OPERATORS.values()}, key=len, reverse=True)


@contextlib.contextmanager
def intercepting(
    observer: Callable[[str, Callable[[], Any], Any, tuple[Any, ...]], Any],
) -> Iterator[None]:
    """Call `observer(kind, proceed, group, arguments)` in place of each collective or transfer."""
    with contextlib.ExitStack() as patches:
        for owner in set(_subclasses(dist.ProcessGroup)):
            for name, method in list(vars(owner).items()):
                bare = name.replace("_", "")
                kind = next((k for k in _KINDS if bare.startswith(k.replace("_", ""))), None)
                if kind and inspect.isfunction(method) and hasattr(dist.ProcessGroup, name):
                    setattr(owner, name, _observed(method, functools.partial(observer, kind)))
                    patches.callback(setattr, owner, name, method)
        yield


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = kind.__subclasses__()
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _observed(method: Callable[..., Any], observer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def observed(group: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        proceed = functools.partial(method, group, *arguments, **keywords)
        return observer(proceed, group, (*arguments, *keywords.values()))

    return observed
