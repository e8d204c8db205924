"""Context-parallel bugs from public trackers, each planted by patching correct code."""

import re
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from planted_bugs import BACKWARD, FIRST, FORWARD, MODULE, NO_MODULE, registry, wrap

from pytest_distparallel.suites.context_parallel import ring, sharding, test_gpt, ulysses
from pytest_distparallel.suites.gpt.data import IGNORED, Batch
from pytest_distparallel.suites.gpt.model import count_positions

BUGS, bug = registry()


def gpt(attention, zigzag):
    return partial(test_gpt.test_loss_and_gradients_match, attention=attention, zigzag=zigzag)


def diverges(module):
    return f"{MODULE}{re.escape(module)} on ranks 0-3"


RING_GPT = gpt(ring.ring_attention, zigzag=True)
ULYSSES_GPT = gpt(ulysses.ulysses_attention, zigzag=False)
LOSS_ALONE = r"\n  loss .* instead of " + FORWARD + NO_MODULE


# Attention


# https://github.com/deepspeedai/DeepSpeed/issues/5808
@bug(ULYSSES_GPT, diverges("blocks.0.attention.output"))
def all_to_all_assumes_one_row(patch):
    def all_to_all(original, x, group, scatter, gather):
        joined = original(x, group, scatter, gather)
        # What arrived, with the sender as its first dimension, is only reshaped.
        return torch.stack(joined.chunk(group.size(), gather)).reshape(joined.shape)

    wrap(patch, ulysses, "all_to_all", all_to_all)


# https://github.com/huggingface/diffusers/issues/14265
@bug(RING_GPT, FIRST + r"blocks\.1\.attention\.value\.\w+ on ranks 0-3" + BACKWARD + NO_MODULE)
def ring_backward_reuses_its_own_block(patch):
    def circulate(original, block, group):
        return ((owner, block) for owner, _ in original(block, group))

    def backward(original, ctx, gradient):
        with patch.context() as meanwhile:
            wrap(meanwhile, ring, "circulate", circulate)
            return original(ctx, gradient)

    wrap(patch, ring._Ring, "backward", backward)


# https://github.com/PrimeIntellect-ai/prime-rl/pull/3007
@bug(RING_GPT, diverges("blocks.1.attention.output"))
def ring_ignores_the_models_scale(patch):
    # The first layer's scale is the default one.
    def shard_context(original, model, split, attention):
        def with_default_scale(split, query, key, value, *, causal, scale):
            return attention(split, query, key, value, causal=causal, scale=query.shape[-1] ** -0.5)

        original(model, split, with_default_scale)

    wrap(patch, test_gpt, "shard_context", shard_context)


# https://github.com/verl-project/verl/pull/7221
@bug(RING_GPT, diverges("blocks.0.attention.output"))
def attention_takes_zigzag_shares_for_contiguous(patch):
    def block_scores(original, query, key, split, owner, causal):
        return original(query, key, replace(split, zigzag=False), owner, causal)

    wrap(patch, ring, "block_scores", block_scores)


# https://github.com/ROCm/aiter/pull/3334
@bug(RING_GPT, diverges("blocks.0.attention.output"))
def each_block_centres_its_own_keys(patch):
    def block_scores(original, query, key, *rest):
        # One softmax ignores the shift. Blocks that are shifted differently cannot be merged.
        return original(query, key - key.mean(-2, keepdim=True), *rest)

    wrap(patch, ring, "block_scores", block_scores)


# Positions and targets


# https://github.com/NVIDIA-NeMo/Automodel/pull/2377, with rotary embeddings
@bug(RING_GPT, diverges("embed.positions") + r" \(the ranks produce only 25% of it\)")
def every_rank_counts_positions_from_zero(patch):
    def shard_context(original, model, split, attention):
        original(model, split, attention)
        model.embed.locate = count_positions

    wrap(patch, test_gpt, "shard_context", shard_context)


# https://github.com/huggingface/transformers/pull/36607
@bug(ULYSSES_GPT, LOSS_ALONE)
def targets_shifted_after_the_split(patch):
    def own_batch(original, batch, split):
        labels = F.pad(batch.targets[:, :-1], (1, 0), value=IGNORED)
        own = original(Batch(batch.tokens, labels), split)
        return Batch(own.tokens, F.pad(own.targets[:, 1:], (0, 1), value=IGNORED))

    wrap(patch, sharding, "own_batch", own_batch)


# The loss and the gradients


# https://github.com/PrimeIntellect-ai/prime-rl/pull/1960
@bug(ULYSSES_GPT, LOSS_ALONE)
def mean_of_the_ranks_means(patch):
    def token_loss(original, logits, targets, count):
        return original(logits, targets, (targets != IGNORED).sum() * dist.get_world_size())

    wrap(patch, sharding, "token_loss", token_loss)


# https://github.com/NVIDIA/Megatron-LM/issues/906
@bug(RING_GPT, FIRST + r"head\.bias on ranks 0-3 \(exactly 4x\)" + BACKWARD)
def loss_scaled_for_an_average_that_is_a_sum(patch):
    def own_loss(original, model, batch, split):
        loss = original(model, batch, split)
        # The loss that is reported stays right.
        return loss.detach() + split.group.size() * (loss - loss.detach())

    wrap(patch, sharding, "own_loss", own_loss)


# https://github.com/ByteDance-Seed/VeOmni/pull/1115
@bug(ULYSSES_GPT, FIRST + r"head\.bias on ranks 0-3 \([^\n]*a sum is missing\)" + BACKWARD)
def gradients_reduced_over_data_parallel_ranks_only(patch):
    # Every rank is in the context-parallel group, so each is alone in its data-parallel one.
    patch.setattr(sharding, "sum_gradients", lambda model, group: None)
