"""Offloading activations to the CPU frees the device and changes no number."""

from contextlib import nullcontext

import pytest
import torch

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.pipeline.driver import Pipeline, cut, model_and_batch
from pytest_distparallel.suites.pipeline.offloading import Offload
from pytest_distparallel.suites.pipeline.schedules import GPIPE, ONE_F_ONE_B, ZERO_BUBBLE
from pytest_distparallel.suites.pipeline.watching import Activations


@pytest.mark.parametrize(
    ("schedule", "pinned"),
    [(ONE_F_ONE_B, False), (ZERO_BUBBLE, False), (GPIPE, True)],
    ids=["1F1B", "InterleavedZeroBubble", "GPipe-pinned"],
)
def test_offloaded_step_matches(world, schedule, pinned):
    if pinned:
        world.require("pinned_memory")
    model, batch = model_and_batch(world, schedule)
    reference = Reference(model, batch, loss_fn)
    pipeline, offload = (
        Pipeline(schedule, cut(world, model, schedule)),
        Offload(world.device, pinned=pinned),
    )

    with offload:
        loss = pipeline.step(batch)

    reference.assert_matches(pipeline.modules, loss)
    assert offload.stored > 0
    assert offload.restored > 0


def test_offloading_on_and_off_agree(world):
    model, batch = model_and_batch(world, GPIPE)

    def results(context):
        pipeline = Pipeline(GPIPE, cut(world, model, GPIPE))
        with context:
            loss = pipeline.step(batch)
        return loss, {name: p.grad for name, p in pipeline.modules[0].named_parameters()}

    torch.testing.assert_close(results(Offload(world.device)), results(nullcontext()))


def test_offloaded_activations_leave_the_device(world):
    model, batch = model_and_batch(world, GPIPE)

    def most_alive(context):
        pipeline = Pipeline(GPIPE, cut(world, model, GPIPE))
        activations = Activations(pipeline.modules)
        with context:
            pipeline.step(batch)
        return activations.most_alive

    assert most_alive(nullcontext()) >= 2 * world.size
    assert most_alive(Offload(world.device)) == 1


def test_backward_reads_the_copies_in_host_memory(world):
    """The negative control: spoil the copies, and the gradients must go wrong."""
    model, batch = model_and_batch(world, GPIPE)
    reference = Reference(model, batch, loss_fn)
    pipeline, places = Pipeline(GPIPE, cut(world, model, GPIPE)), set()

    class Spoiling(Offload):
        def store(self, tensor):
            device, copy = super().store(tensor)
            places.add(copy.device)
            return device, 1.01 * copy if copy.is_floating_point() else copy

    with Spoiling(world.device):
        pipeline.step(batch)

    with pytest.raises(WrongResult, match="gradient"):
        reference.assert_matches(pipeline.modules)
    assert places == {torch.device("cpu")}


def test_offloading_lowers_peak_memory(world):
    """GPipe holds every microbatch's activations at once, and here they dwarf the weights."""
    world.require("memory_stats")
    model, _ = model_and_batch(world, GPIPE, layers=4 * world.size, context=128, hidden=512)
    batch = make_batch(model.config, world.device, rows=32)
    memory = torch.get_device_module(world.device)

    def peak(context):
        pipeline = Pipeline(GPIPE, cut(world, model, GPIPE), microbatches=8)
        with context:
            pipeline.step(batch)  # Allocates what lasts: gradients, buffers and workspaces.
            memory.reset_peak_memory_stats()
            before = memory.memory_allocated()
            pipeline.step(batch)
        return memory.max_memory_allocated() - before

    assert peak(Offload(world.device)) < peak(nullcontext()) / 2
