"""Follows calls through their futures, and observes the waits that only the ranks can end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch as real_torch

from pytest_distparallel.comms.callers import Callers
from pytest_distparallel.comms.events import Events
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.comms.races import PendingCalls
from pytest_distparallel.comms.waits import Observer
from pytest_distparallel.compat.originals import functools, sys, weakref
from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_torch import hide_from_compiler, intercept_method
from pytest_distparallel.protocol import lanes

_FUTURES = Patch(
    Where.CHECKS,
    "`Future.wait`, `then`, `add_done_callback`, `done` and `value`; `collect_all`; DDP's "
    "`_register_comm_hook`",
    "To follow a call through its futures",
)


class Futures:
    def __init__(
        self, ledger: Ledger, callers: Callers, rank: int, pending: PendingCalls, events: Events
    ) -> None:
        self._ledger, self._callers, self._rank = ledger, callers, rank
        self._pending, self._events = pending, events
        # Those of works, and all that are made from them. RPC's, for one, are not among them.
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        # The calls that are complete once a future is.
        self._behind: weakref.WeakKeyDictionary[Any, Sequence[Call]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        intercept_future_use(self._wait, self._then, self._collect, self._learn)
        after_each_comm_hook(self._learn)

    def add(self, future: Any, calls: Sequence[Call]) -> None:
        self._known.add(future)
        if not is_done(future):
            when_done(future, self._ledger.expect_future(calls))
        self._behind[future] = calls

    def _is_known(self, future: object) -> bool:
        return future in self._known or is_completed_by_python(future)

    def _calls_of(self, future: object) -> Sequence[Call]:
        return self._behind.get(future, ()) if is_future(future) else ()

    def _learn(self, future: object) -> None:
        self._events.calls_awaited(self._calls_of(future))

    def _wait(self, proceed: Callable[[], Any], future: Any) -> Any:
        __tracebackhide__ = True
        self._learn(future)
        is_pending = is_future(future) and not is_done(future)
        if not (is_pending and self._is_known(future)):
            return proceed()
        fields = {"name": "wait", "lane": lanes.FUTURE, "members": [self._rank]}
        call = self._ledger.aside(fields | self._callers.trace().fields(), timeout=lambda: None)
        return self._ledger.block_on([call], proceed, is_wait=True)

    def _then(self, attach: Callable[[Any], Any], future: object, callback: Any) -> Any:
        __tracebackhide__ = True
        callback = self._pending.calling_back(self._calls_of(future), callback)
        return self._collect(functools.partial(attach, callback), [future])

    def _collect(self, proceed: Callable[[], Any], futures: Sequence[object]) -> Any:
        __tracebackhide__ = True
        if (made := proceed()) is not None:
            self._behind[made] = [call for future in futures for call in self._calls_of(future)]
            if all(map(self._is_known, futures)):
                self._known.add(made)
        return made


# As they were before we patched them.
is_done, when_done = real_torch._C.Future.done, real_torch._C.Future.add_done_callback


def is_future(value: object) -> bool:
    return isinstance(value, real_torch._C.Future)


def intercept_future_use(
    wait: Observer, then: Observer, collect: Observer, see_done: Callable[[Any], None]
) -> None:
    """Call `wait(proceed, future)`, `then(attach, future, callback)`, `collect(proceed, futures)`.

    `see_done(future)` follows each look that finds one complete.
    """
    kind: Any = real_torch._C.Future
    intercept_method(_FUTURES, kind, "wait", wait)
    collect_all, jit_wait = real_torch._C._collect_all, real_torch._C.wait

    def attaching(method: Callable[..., Any]) -> Observer:
        def attach(future: object, callback: object) -> Any:
            __tracebackhide__ = True
            return then(functools.partial(method, future), future, callback)

        hide_from_compiler(attach, with_callees=False)
        return attach

    def look(proceed: Callable[[], Any], future: object) -> Any:
        __tracebackhide__ = True
        if (result := proceed()) is not False:
            see_done(future)
        return result

    def collected(futures: list[Any]) -> Any:
        return collect(functools.partial(collect_all, futures), futures)

    def waited(future: Any) -> Any:
        __tracebackhide__ = True
        return wait(functools.partial(jit_wait, future), future)

    for name in ("then", "add_done_callback"):
        _FUTURES.set(kind, name, attaching(getattr(kind, name)))
    for name in ("done", "value"):
        intercept_method(_FUTURES, kind, name, look)
    _FUTURES.set(real_torch._C, "_collect_all", collected)
    _FUTURES.set(real_torch._C, "wait", waited)


def after_each_comm_hook(observer: Callable[[object], None]) -> None:
    """Call `observer(future)` with each future that goes back to DDP, which waits for it in C++."""
    distributed: Any = real_torch.distributed
    register = distributed._register_comm_hook

    def observed(
        reducer: object, state: object, hook: Callable[..., object], *rest: object
    ) -> None:
        @functools.wraps(hook)
        def run(state: object, bucket: object) -> object:
            __tracebackhide__ = True
            observer(future := hook(state, bucket))
            return future

        register(reducer, state, run, *rest)

    _FUTURES.set(distributed, "_register_comm_hook", observed)


def is_completed_by_python(future: Any) -> bool:
    """Whether a test made it, so that only a thread which we can see could complete it."""
    rpc: Any = sys.modules.get("torch.distributed.rpc.api")
    serves_calls = rpc is not None and rpc._is_current_rpc_agent_set()
    return isinstance(future, real_torch.futures.Future) and not serves_calls
