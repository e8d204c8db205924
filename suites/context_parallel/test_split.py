"""The ranks' positions make up the sequence, and zigzag order evens out their work."""

import pytest
import torch

from pytest_distparallel.suites.context_parallel.sharding import own_batch
from pytest_distparallel.suites.context_parallel.split import Split
from pytest_distparallel.suites.gpt.data import Batch
from pytest_distparallel.suites.megatron.mappings import SEQUENCE, all_gather


def test_shares_join_into_the_sequence(world, group, zigzag):
    split = Split(group, 6 * world.size, zigzag)
    whole = torch.randn(2, split.length).to(world.device)

    joined = all_gather(split.take(whole, SEQUENCE), group, SEQUENCE)

    assert torch.equal(joined, split.to_rank_order(whole, SEQUENCE))
    assert torch.equal(split.to_text_order(joined, SEQUENCE), whole)


def test_every_target_is_the_next_token_wherever_that_is(world, group, zigzag):
    split = Split(group, 6 * world.size, zigzag)
    text = torch.arange(split.length + 1, device=world.device)[None]

    own = own_batch(Batch(text[:, :-1], text[:, 1:]), split)

    assert torch.equal(own.targets, own.tokens + 1)


def test_only_zigzag_order_balances_causal_attention(world, group, zigzag):
    if world.size == 1:
        pytest.skip("one rank is always in balance")
    split = Split(group, 6 * world.size, zigzag)

    keys_seen = {int((split.positions(rank) + 1).sum()) for rank in range(world.size)}

    assert len(keys_seen) == (1 if zigzag else world.size)


def test_uneven_chunks_are_refused(world, group):
    with pytest.raises(ValueError, match=f"a multiple of {2 * world.size}"):
        Split(group, 3 * world.size, zigzag=True)
