"""Races in other people's code that do no harm, and that no user could mend."""

from __future__ import annotations

import itertools
from typing import Any

from pytest_distparallel.protocol.streams import Use

# Where Lightning's Trainer and its Fabric wrap a model in DDP.
_LIGHTNINGS_FILE, _LIGHTNINGS_FUNCTIONS = "strategies/ddp.py", ("_setup_model", "setup_module")


def is_harmless(race: Any, earlier: Use, later: Use) -> bool:
    """`race` is the device's own record of the two."""
    return _is_handshake(earlier, later) or any(
        _copies_more_than_it_needs(one, other) or _is_lightnings_start(one)
        for one, other in itertools.permutations((race.earlier, race.later))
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


def _is_lightnings_start(access: Any) -> bool:
    """It builds DDP on a stream that nothing waits for, long before the first step."""
    return any(
        function in _LIGHTNINGS_FUNCTIONS and file.endswith(_LIGHTNINGS_FILE)
        for file, _, function in access.lines
    )
