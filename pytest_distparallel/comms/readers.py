"""The methods that read a tensor's memory with no operator, or with more of it than they need."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

from pytest_distparallel.compat.originals import functools, os, threading
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_python import frame_at
from pytest_distparallel.compat.private_torch import hide_from_compiler
from pytest_distparallel.compat.torch_originals import torch

_READERS = Patch(
    Where.CHECKS,
    "`Tensor.tolist` and other readers, while a call or a simulated copy may be under way",
    "To see a result that is read too early",
)

# Each with the name that reports give it.
READING = {
    "tolist": "tolist",
    "__repr__": "printing",
    "__reduce_ex__": "pickling",
    "__deepcopy__": "deepcopy",
    # torch.tensor() takes the elements of a list so, with Python's dispatch keys turned off.
    "__float__": "float",
    "__index__": "int",
}
_SHALLOW_COPY = copy.copy.__code__

# It is given the method's name, the tensor, and the rest of the call.
Observer = Callable[[str, Any, Callable[[], Any]], Any]

lock = threading.RLock()
_observers: dict[Observer, Collection[str]] = {}


def observe(observer: Observer, methods: Collection[str]) -> None:
    """With no methods it stops. A test may patch the same names, and undo that, at any time."""
    with lock:
        changed = {*_observers.pop(observer, ()), *methods}
        if methods:
            _observers[observer] = methods
        for name in changed:
            _patch(name, _is_wanted(name))
        _undo_with_the_other_patches()


def _stop_all() -> None:
    for observer in list(_observers):
        observe(observer, ())


def _leave_to_parent() -> None:
    """Another thread may have held this lock, or an observer's, at the fork."""
    global lock
    lock = threading.RLock()
    _stop_all()


os.register_at_fork(after_in_child=_leave_to_parent)


@functools.cache
def _undo_with_the_other_patches() -> None:
    def undo() -> None:
        _stop_all()
        _undo_with_the_other_patches.cache_clear()

    _READERS.undone_by(undo)


def _patch(name: str, on: bool) -> None:
    found: Any = vars(torch.Tensor).get(name)
    stock = found.stock if getattr(found, "observers", None) is _observers else found
    if on and isinstance(stock, FunctionType | None):
        setattr(torch.Tensor, name, _reader(name, stock))
    elif stock is None and found is not None:
        delattr(torch.Tensor, name)
    elif stock is not found:
        setattr(torch.Tensor, name, stock)


def _as_stock(name: str, proceed: Callable[[], Any]) -> Any:
    """`__torch_function__` is given whatever the class has under that name."""
    __tracebackhide__ = True
    with lock:
        _patch(name, on=False)
    try:
        return proceed()
    finally:
        with lock:
            _patch(name, _is_wanted(name))


def _is_wanted(name: str) -> bool:
    return any(name in methods for methods in _observers.values())


def _reader(name: str, stock: Any) -> Callable[..., Any]:
    method = stock or getattr(torch.Tensor.__base__, name)

    @functools.wraps(method)
    def read(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        proceed = functools.partial(method, tensor, *arguments, **keywords)
        if torch.overrides.has_torch_function_unary(tensor):
            proceed = functools.partial(_as_stock, name, proceed)
        if frame_at(1).f_code is not _SHALLOW_COPY:
            for observer, methods in list(_observers.items()):
                if name in methods:
                    proceed = functools.partial(observer, name, tensor, proceed)
        return proceed()

    hide_from_compiler(read)
    vars(read).update(observers=_observers, stock=stock)
    return read
