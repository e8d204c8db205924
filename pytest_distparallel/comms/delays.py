"""Under --dist-vary, holds a rank up before its calls and after its waits."""

from __future__ import annotations

from pytest_distparallel.compat.originals import time
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank import variation


class Delays:
    def __init__(self, spec: RankSpec) -> None:
        self._spec, self._place = spec, 0

    def restart(self) -> None:
        """So that a test is delayed alike whichever tests came before it."""
        self._place = 0

    def pause(self) -> None:
        spec = self._spec
        if spec.variation is not None:
            self._place += 1
            if seconds := variation.delay(spec.variation, spec.rank, spec.size, self._place - 1):
                time.sleep(seconds)
