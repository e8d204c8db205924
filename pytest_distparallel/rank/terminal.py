"""A debugger's prompt is answered at the controller's terminal, and an IDE's pause is told."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pytest_distparallel.compat import of_debuggers
from pytest_distparallel.protocol.messages import Paused
from pytest_distparallel.rank.link import Link

# The IDE may be holding another thread just as that one sends.
_SEND_PATIENCE = 1.0


def welcome_debuggers(link: Link) -> None:
    def tell(threads: int) -> None:
        if not link.is_in_child:
            link.send(Paused(threads), _SEND_PATIENCE)

    @contextlib.contextmanager
    def paused() -> Iterator[None]:
        tell(1)
        try:
            yield
        finally:
            tell(-1)

    of_debuggers.answer_reopened_prompts(link.stdin)
    of_debuggers.around_ide_pauses(paused)
