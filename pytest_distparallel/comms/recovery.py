"""After a fault: wakes a rank that waits in vain, and finds out whether a group still works."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from datetime import timedelta

from pytest_distparallel.compat import private_torch
from pytest_distparallel.compat.torch_originals import dist, torch

_UNUSED_TAG = (1 << 31) - 1


def break_off_waits(groups: Iterable[dist.ProcessGroup] | None = None) -> None:
    """When a wait times out, gloo closes the group's connections, and all its other waits raise.

    A wait for a device cannot be ended, so a rank in one is killed.
    """
    for group in private_torch.live_groups() if groups is None else groups:
        for peer in {*range(group.size())} - {group.rank()}:
            with contextlib.suppress(Exception):
                backend = private_torch.backend_of(group, "cpu")
                work = backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))


def roll_call(device: torch.device, group: dist.ProcessGroup | None = None) -> float | None:
    """Collective. How many ranks answered, or None if the backend ran nothing."""
    answers = torch.ones(1, dtype=torch.float32, device=device)
    try:
        size = dist.get_world_size(group)
        dist.all_reduce(answers, group=group)
        count = answers.item()
    except (RuntimeError, ValueError):
        return None
    if size > 1:
        return None if count == 1 else count
    # With one rank a sum changes nothing, and NCCL holds back only what is made of transfers.
    echo = torch.zeros_like(answers)
    try:
        dist.all_to_all([echo], [answers], group=group)
    except (RuntimeError, ValueError):
        return count
    return echo.item() or None
