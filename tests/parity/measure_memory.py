"""The memory that a check of a large model takes. Too slow for CI, so name this file to run it."""

import resource
import sys
import time

import pytest
import torch.distributed as dist

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard


def report_peaks(world, label, started):
    """Adds up peaks that need not coincide, and shared pages once for each rank."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = [None] * world.size
    dist.all_gather_object(peaks, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9)
    if world.rank == 0:
        each = " + ".join(f"{peak:.1f}" for peak in peaks)
        print(f"{label}: {each} = {sum(peaks):.1f} GB, {time.monotonic() - started:.0f} s")
    assert sum(peaks) < 10


@pytest.mark.world(4, isolate=True, timeout=900)
def test_100m_parameters_fit_in_10_gb(world):
    config = GPTConfig(
        vocabulary=10_001, context=64, width=768, hidden=3072, heads=12, head_width=64, layers=12
    )
    model, batch = make_model(config, world.device), make_batch(config, world.device, rows=2)
    assert sum(parameter.numel() for parameter in model.parameters()) > 100e6
    started = time.monotonic()
    reference = Reference(model, batch, loss_fn)

    shard(model, world.mesh(tp=-1))
    loss = loss_fn(model, batch)
    loss.backward()
    reference.assert_matches(model, loss)
    report_peaks(world, "a match", started)

    started = time.monotonic()
    model.blocks[3].mlp.up.weight.grad *= 1.001
    with pytest.raises(WrongResult, match=r"blocks\.3\.mlp\.up\.weight"):
        reference.assert_matches(model, loss)
    report_peaks(world, "a mismatch", started)
