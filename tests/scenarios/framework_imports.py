"""Frameworks that each rank sets up at import, before there is a test to fail."""

import os
from unittest import mock

import lightning
import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState

pytestmark = pytest.mark.world(2)
JOINED, TOO_MANY = lightning.Fabric(), lightning.Trainer(devices=3, barebones=True)
# A rank that is told nothing, as on a device that accelerate does not know.
with mock.patch.dict(os.environ):
    os.environ.pop("ACCELERATE_USE_CPU", None)
    ALONE, STATE = Accelerator(), PartialState()


class Later(lightning.Fabric):
    strategy = None


UNREADABLE = Later()


def test_what_could_not_be_read_warns():
    with pytest.warns(UserWarning, match="cannot tell whether"):
        assert UNREADABLE.world_size > 0


def test_trainer_is_read():
    assert TOO_MANY.strategy.global_rank < 3  # at fault


def test_accelerator_is_read():
    assert ALONE.is_main_process  # at fault


def test_state_is_read():
    assert STATE.process_index == 0  # at fault


def test_neither_is_used(world):
    assert JOINED.global_rank < world.size


@pytest.mark.world(2, allow=["framework-mismatch"])
def test_allowed():
    assert (TOO_MANY.num_devices, ALONE.num_processes) == (3, 1)


def test_a_new_state_is_read_as_usual(world):
    AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(AttributeError, match="_reset_state"):
        _ = STATE.num_processes
    accelerator = Accelerator()
    mean = torch.compile(lambda x: x / accelerator.num_processes, backend="eager", fullgraph=True)
    assert mean(torch.ones(())) == 0.5
    with mock.patch.object(accelerator.state, "num_processes", 8):
        assert accelerator.num_processes == 8
    assert (accelerator.num_processes, accelerator.process_index) == (2, world.rank)
