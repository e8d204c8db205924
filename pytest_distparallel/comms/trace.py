"""Shows in a trace the wait that DDP makes in C++ as a backward pass ends."""

from __future__ import annotations

from pytest_distparallel.comms import waits
from pytest_distparallel.comms.ledger import Call, Ledger


class ReducerWaits:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # DDP's last call, by its backward pass.
        self._last: dict[int, Call] = {}

    def trace(self, call: Call) -> None:
        """For each of DDP's calls. The slice goes to the last of its pass."""
        if (backward := waits.backward_pass()) is None:
            return
        is_first, self._last = backward not in self._last, {backward: call}
        if is_first:
            waits.around_end_of_backward_pass(
                lambda: self._ledger.begin_span(self._last.get(backward, call), is_wait=True),
                self._ledger.end_span,
            )
