"""Cross-entropy over a sharded, padded vocabulary gives the dense loss and gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import IGNORED
from pytest_distparallel.suites.megatron import mappings
from pytest_distparallel.suites.megatron.cross_entropy import vocab_parallel_cross_entropy

ROWS, POSITIONS = 3, 7


def make_problem(world, group, dtype, scale):
    """Whole logits, this rank's columns of them once padded, and targets."""
    vocabulary = 5 * world.size + 1
    padded = (scale * torch.randn(ROWS, POSITIONS, 6 * world.size)).to(world.device, dtype)
    targets = torch.randint(vocabulary, (ROWS, POSITIONS)).to(world.device)
    targets[0, :2] = torch.tensor([0, vocabulary - 1])
    targets[1, 3:] = IGNORED
    part = mappings.own_slice(padded, group, -1).clone().requires_grad_()
    return padded[..., :vocabulary].clone().requires_grad_(), part, targets


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("scale", [1, 1000])
def test_loss_and_gradient_match(world, group, dtype, scale, smoothing):
    logits, part, targets = make_problem(world, group, dtype, scale)
    vocabulary = logits.shape[-1]

    def dense_loss(_, logits):
        flat = logits.flatten(0, 1).float()
        return F.cross_entropy(flat, targets.flatten(), reduction="sum", label_smoothing=smoothing)

    reference = Reference(nn.Identity(), logits, dense_loss)

    loss = vocab_parallel_cross_entropy(part, targets, group, vocabulary, smoothing).sum()
    loss.backward()

    shards = {"batch": (group, [Shard(2)], lambda padded: padded[..., :vocabulary])}
    reference.assert_matches([], loss, batch=part, shards=shards)


def test_logits_are_left_unchanged(world, group, dtype):
    logits, part, targets = make_problem(world, group, dtype, scale=1)
    before = part.detach().clone()

    vocab_parallel_cross_entropy(part, targets, group, logits.shape[-1]).sum().backward()

    assert torch.equal(part, before)
