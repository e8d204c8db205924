"""What the sharded GPT sends in a forward and a backward pass: call by call, and in total."""

import math

import pytest

from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard

RANKS, ROWS = 2, 3
CONFIG = GPTConfig.fitting(tp=RANKS, layers=1)
# Attention and the MLP, in each block.
SUBLAYERS = 2 * CONFIG.layers
# In bytes: the whole residual stream, and a rank's logits, padded since the vocabulary is odd.
RESIDUAL = ROWS * CONFIG.context * CONFIG.width * CONFIG.dtype.itemsize
LOGITS = ROWS * CONFIG.context * math.ceil(CONFIG.vocabulary / RANKS) * CONFIG.dtype.itemsize

pytestmark = pytest.mark.world(RANKS)


def calls_of_one_pass(world, sequence_parallel):
    model, batch = make_model(CONFIG, world.device), make_batch(CONFIG, world.device, ROWS)
    shard(model, world.mesh(tp=-1), sequence_parallel=sequence_parallel)
    with world.record() as calls:
        loss_fn(model, batch).backward()
    return calls


def test_tensor_parallel_volume(world, expecttest):
    calls = calls_of_one_pass(world, sequence_parallel=False)

    # One each way for a sublayer, one forward for the embedding and one backward for the head.
    all_reduces = 2 * SUBLAYERS + 2
    assert sum(call.nbytes for call in calls) == all_reduces * RESIDUAL + LOGITS
    expecttest.assert_expected_inline(
        str(calls),
        """\
all_reduce float32[3, 10, 20] among 2 ranks, 2400 bytes
all_reduce float32[3, 10, 20] among 2 ranks, 2400 bytes
all_reduce float32[3, 10, 20] among 2 ranks, 2400 bytes
all_gather float32[3, 10, 27] among 2 ranks, 3240 bytes
all_reduce float32[3, 10, 20] among 2 ranks, 2400 bytes
all_reduce float32[3, 10, 20] among 2 ranks, 2400 bytes
all_reduce float32[3, 10, 20] among 2 ranks, 2400 bytes""",
    )


def test_sequence_parallel_volume(world, expecttest):
    calls = calls_of_one_pass(world, sequence_parallel=True)

    # A sublayer gathers and scatters each way, and the head gathers forward and scatters backward.
    # The embedding all-reduces forward and gathers backward. The norms' gradients stay partial.
    pairs = (2 * SUBLAYERS + 1) * (RESIDUAL // RANKS + RESIDUAL)
    embedding = RESIDUAL + RESIDUAL // RANKS
    assert sum(call.nbytes for call in calls) == pairs + embedding + LOGITS
    expecttest.assert_expected_inline(
        str(calls),
        """\
all_reduce float32[3, 10, 20] among 2 ranks, 2400 bytes
all_gather float32[3, 5, 20] among 2 ranks, 1200 bytes
reduce_scatter float32[6, 5, 20] among 2 ranks, 2400 bytes
all_gather float32[3, 5, 20] among 2 ranks, 1200 bytes
reduce_scatter float32[6, 5, 20] among 2 ranks, 2400 bytes
all_gather float32[3, 5, 20] among 2 ranks, 1200 bytes
all_gather float32[3, 10, 27] among 2 ranks, 3240 bytes
reduce_scatter float32[6, 5, 20] among 2 ranks, 2400 bytes
all_gather float32[3, 5, 20] among 2 ranks, 1200 bytes
reduce_scatter float32[6, 5, 20] among 2 ranks, 2400 bytes
all_gather float32[3, 5, 20] among 2 ranks, 1200 bytes
reduce_scatter float32[6, 5, 20] among 2 ranks, 2400 bytes
all_gather float32[3, 5, 20] among 2 ranks, 1200 bytes""",
    )
