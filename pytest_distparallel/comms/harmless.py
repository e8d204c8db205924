"""Races in other people's code that do no harm, and that no user could mend."""

from __future__ import annotations

import itertools
from typing import Any

from pytest_distparallel.protocol.streams import Use

# Nothing that is done within these counts. Each is the end of a path, and a function.
_EXCUSED = (
    # Lightning builds DDP on a stream that nothing waits for, long before the first step.
    ("pytorch/strategies/ddp.py", "_setup_model"),
    ("pytorch_lightning/strategies/ddp.py", "_setup_model"),
    ("fabric/strategies/ddp.py", "setup_module"),
    # DebugMode logs each operator's output, and so a collective's before its wait.
    ("torch/utils/_debug_mode/_utils.py", "_run_hook"),
)


def is_harmless(race: Any, earlier: Use, later: Use) -> bool:
    """`race` is the device's own record of the two."""
    return _is_handshake(earlier, later) or any(
        _is_excused(one) or _copies_more_than_it_needs(one, other)
        for one, other in itertools.permutations((race.earlier, race.later))
    )


def _is_excused(access: Any) -> bool:
    return any(
        function == name and file.endswith(ending)
        for file, _, function in access.lines
        for ending, name in _EXCUSED
    )


def _is_handshake(earlier: Use, later: Use) -> bool:
    """Pipelining connects its stages by receiving into one tensor twice, and never reads that."""
    is_one_batch = earlier.call and later.call and earlier.call.batch == later.call.batch
    is_torchs = later.through and later.through[0].owner == "torch"
    return bool(is_one_batch and is_torchs and earlier.writes and later.writes)


def _copies_more_than_it_needs(access: Any, other: Any) -> bool:
    """`deepcopy` copies a view's whole storage, of which the view shows only a part."""
    is_larger_read = not access.writes and access.nbytes > other.nbytes
    return is_larger_read and any(function == "__deepcopy__" for *_, function in access.lines)
