"""The one test that `distparallel doctor` runs."""

from __future__ import annotations

from collections.abc import Callable

from pytest_distparallel import World, WrongResult


def test_all_reduce(world: World, record_property: Callable[[str, object], None]) -> None:
    import torch
    import torch.distributed as dist

    record_property("devices", str(world.device))
    record_property("capabilities", ", ".join(sorted(world.capabilities)))
    tensor = torch.tensor([1.0, world.rank], device=world.device)
    dist.all_reduce(tensor)
    expected = [world.size, sum(range(world.size))]
    if tensor.tolist() != expected:
        raise WrongResult(f"the all-reduce gave {tensor.tolist()}, not {expected}")
