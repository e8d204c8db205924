"""Finds out whether a group still runs its calls, as after a refusal it may not."""

from __future__ import annotations

from pytest_distparallel.compat.torch_originals import dist, torch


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
