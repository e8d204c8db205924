"""Shows in a trace the wait that DDP makes in C++ as a backward pass ends."""

from __future__ import annotations

from collections.abc import Callable

from pytest_distparallel.comms.describe import Buffers
from pytest_distparallel.comms.events import Listener
from pytest_distparallel.comms.ledger import Call, Ledger
from pytest_distparallel.compat.private_torch import after_backward_pass, backward_pass


class ReducerWaits(Listener):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # DDP's last call, by its backward pass.
        self._last: dict[int, Call] = {}

    def call_launched(self, call: Call, buffers: Buffers) -> None:
        """The slice goes to DDP's last call of the pass."""
        module = call.operation.module
        if not (module and module.wrapper == "DDP") or (backward := backward_pass()) is None:
            return
        is_first, self._last = backward not in self._last, {backward: call}
        if is_first:
            around_end_of_backward_pass(
                lambda: self._ledger.begin_span(self._last.get(backward, call), is_wait=True),
                self._ledger.end_span,
            )


def around_end_of_backward_pass(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Call these around the final steps that others queue later in this pass, as DDP does."""

    def first() -> None:
        before()
        after_backward_pass(after)

    after_backward_pass(first)
