"""Cross-entropy on logits whose classes are sharded, without ever gathering them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

from pytest_distparallel import unsupported
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import IGNORED
from pytest_distparallel.suites.tensor_parallel.traffic import costs

ROWS, POSITIONS, CLASSES = Shard(0), Shard(2), Shard(1)


def make_problem(world, *positions, ignoring=True):
    """Logits of shape (rows, classes, *positions) with uneven shards, and their targets."""
    classes = 9 * world.size - 1
    logits = 3 * torch.randn(6, classes, *positions)
    targets = torch.randint(classes, (6, *positions))
    targets.view(-1)[:3] = torch.tensor([0, classes - 1, IGNORED if ignoring else 1])
    return logits.to(world.device).requires_grad_(), targets.to(world.device)


def distribute(tensor, mesh, layout):
    sharded = distribute_tensor(tensor.detach(), mesh, layout, src_data_rank=None)
    return sharded.requires_grad_(tensor.requires_grad)


def squared(loss):
    """Sends a different gradient into each loss. A sine would magnify a large sum's rounding."""
    return loss.square().sum()


class Dense:
    """The loss of whole logits, and the gradient that flows back through it."""

    def __init__(self, logits, targets, weight=None, reduction="mean"):
        def loss(_, batch):
            return F.cross_entropy(batch["logits"], targets, weight, reduction=reduction)

        batch = {"logits": logits}
        self.losses = Reference(nn.Identity(), batch, loss)
        self.gradients = Reference(nn.Identity(), batch, lambda *both: squared(loss(*both)))

    def assert_matches(self, loss, logits):
        self.losses.assert_outputs_match([], loss)
        self.gradients.assert_matches([], batch={"logits": logits})


@pytest.mark.parametrize(
    "case",
    [
        "none-2d-ignoring",
        "none-3d-weighted",
        "mean-2d-weighted",
        "mean-3d-ignoring",
        "sum-2d-ignoring",
        "sum-3d-weighted",
        "mean-2d-weighted-ignoring",
    ],
)
def test_three_all_reduces_give_the_dense_loss(world, mesh, case):
    reduction, shape, *options = case.split("-")
    positions = {"2d": (), "3d": (4,)}[shape]
    whole, targets = make_problem(world, *positions, ignoring="ignoring" in options)
    weight = (0.5 + torch.rand(whole.shape[1])).to(world.device) if "weighted" in options else None
    dense = Dense(whole, targets, weight, reduction)
    logits = distribute(whole, mesh, [CLASSES])

    with loss_parallel():
        with costs(all_reduce=3):
            loss = F.cross_entropy(logits, targets, weight, reduction=reduction)
        with costs():
            squared(loss).backward()

    assert (loss.placements, logits.grad.placements) == ((Replicate(),), (CLASSES,))
    dense.assert_matches(loss, logits)


def test_logits_sharded_on_another_dimension_are_refused(world, mesh):
    whole, targets = make_problem(world)

    with loss_parallel(), pytest.raises(ValueError, match="loss_parallel"):
        F.cross_entropy(distribute(whole, mesh, [ROWS]), targets)


@pytest.fixture
def grid(world, dp):
    """A mesh of data by tensor parallelism, if this torch's loss_parallel takes one."""
    mesh = world.mesh(dp=dp, tp=-1)
    logits = distribute(torch.ones(2, world.size, device=world.device), mesh, [ROWS, CLASSES])
    with loss_parallel():
        try:
            F.log_softmax(logits, dim=1)
        except ValueError as error:
            refusal = str(error)
        else:
            return mesh
    assert "one-dimensional" in refusal
    unsupported(f"loss_parallel takes only one-dimensional meshes in torch {torch.__version__}")


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(
    ("layout", "target_layout", "positions"),
    [
        pytest.param([ROWS, CLASSES], [ROWS, Replicate()], (), id="rows"),
        pytest.param([Replicate(), CLASSES], [Replicate(), Replicate()], (), id="replicated"),
        pytest.param([CLASSES, ROWS], [Replicate(), ROWS], (), id="classes-first"),
        pytest.param([POSITIONS, CLASSES], [Shard(1), Replicate()], (4,), id="positions"),
    ],
)
def test_the_other_mesh_dimension(world, grid, layout, target_layout, positions, reduction):
    whole, targets = make_problem(world, *positions)
    dense = Dense(whole, targets, reduction=reduction)
    logits = distribute(whole, grid, layout)

    with loss_parallel():
        loss = F.cross_entropy(
            logits, distribute(targets, grid, target_layout), reduction=reduction
        )
        squared(loss).backward()

    dense.assert_matches(loss, logits)


def test_a_mean_over_two_mesh_dimensions_is_refused(world, grid):
    whole, targets = make_problem(world)
    logits = distribute(whole, grid, [ROWS, CLASSES])

    with loss_parallel(), pytest.raises(NotImplementedError, match="mean"):
        F.cross_entropy(logits, distribute(targets, grid, [ROWS, Replicate()]))


def test_partial_logits_are_refused(world, grid):
    part, targets = make_problem(world)
    logits = DTensor.from_local(part, grid, [Partial(), CLASSES])

    with loss_parallel(), pytest.raises(ValueError, match="Shard or Replicate"):
        F.cross_entropy(logits, targets, reduction="sum")


def test_plain_targets_for_sharded_rows_are_refused(world, grid):
    whole, targets = make_problem(world)

    with loss_parallel(), pytest.raises(ValueError, match="requires a DTensor"):
        F.cross_entropy(distribute(whole, grid, [ROWS, CLASSES]), targets, reduction="sum")
