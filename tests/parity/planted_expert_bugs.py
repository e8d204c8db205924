"""Expert-parallel bugs from public trackers, each planted by patching correct code.

A bug names the bundled suite test that must catch it, and what the message must say.
"""

from functools import partial

import torch
from planted_bugs import BACKWARD, FIRST, MODULE, registry, wrap

from pytest_distparallel.suites.expert_parallel import (
    data_parallel,
    dispatch,
    sharding,
    test_gpt,
    test_loads,
    test_pipeline,
    test_training,
    training,
)
from pytest_distparallel.suites.gpt import experts
from pytest_distparallel.suites.pipeline.schedules import ONE_F_ONE_B

BUGS, bug = registry()


def scale_gradient(tensor, factor):
    """The same values, whose gradient is multiplied on its way back."""
    same = tensor.clone()
    if same.requires_grad:
        same.register_hook(lambda gradient: gradient * factor)
    return same


def replicated_experts(wrapper):
    return partial(test_gpt.test_replicated_experts_match, stacked=True, wrap=wrapper)


GPT = partial(test_gpt.test_loss_and_gradients_match, stacked=True)
SEPARATE_GPT = partial(test_gpt.test_loss_and_gradients_match, stacked=False)
PIPELINE = partial(test_pipeline.test_loss_and_gradients_match, schedule=ONE_F_ONE_B, stacked=True)

LAST_EXPERTS = r"blocks\.1\.mlp\.experts\.\w+ "
LAST_ROUTER = r"blocks\.1\.mlp\.router\.\w+ "
WEIGHTS = r"The weights themselves differ[^\n]*"


# Placing the experts


# https://github.com/deepspeedai/DeepSpeed/issues/6589
@bug(GPT, WEIGHTS + r"blocks\.0\.mlp\.experts\.\w+ and 7 more on ranks 1-3")
def every_rank_loads_the_first_experts(patch):
    wrap(patch, sharding, "own_part", lambda part, stack, kept: part(stack, range(len(kept))))


# https://github.com/vllm-project/vllm/pull/46441
@bug(PIPELINE, WEIGHTS + LAST_EXPERTS + "and 3 more on ranks 2, 3")
def experts_loaded_by_global_rank(patch):
    def own_part(stack, kept):
        start = torch.distributed.get_rank() * len(kept)
        found = stack.detach()[start : start + len(kept)]
        # On a later stage the slice is empty, and nothing is loaded.
        part = stack.new_zeros(len(kept), *stack.shape[1:])
        part[: len(found)] = found
        return part

    patch.setattr(sharding, "own_part", own_part)


# Dispatch


# https://github.com/huggingface/transformers/pull/48792, in a comment
@bug(SEPARATE_GPT, MODULE + r"blocks\.0\.mlp\.experts\b")
def global_indices_given_to_local_experts(patch):
    def run_experts(original, own, tokens, chosen):
        # Only the first rank's indices are in range, and the others' rows are dropped.
        return original(own, tokens, chosen) * (torch.distributed.get_rank() == 0)

    wrap(patch, dispatch, "run_experts", run_experts)


# https://github.com/NVIDIA-NeMo/Automodel/pull/1260
@bug(GPT, FIRST + r"blocks\.1\.mlp_norm\." + BACKWARD)
def tokens_get_gradients_from_local_experts_only(patch):
    def send(original, own, tokens, chosen, group):
        is_local = (chosen // len(own) == group.rank()).unsqueeze(-1)
        return original(own, scale_gradient(tokens, is_local), chosen, group)

    wrap(patch, sharding, "dispatch", send)


# https://github.com/NVIDIA-NeMo/Automodel/pull/2995, the second fault
@bug(GPT, FIRST + LAST_ROUTER + BACKWARD)
def gates_detached_on_their_way(patch):
    def shard_experts(original, mixture, ep):
        original(mixture, ep)
        forward = mixture.forward

        def with_detached_gates(x):
            with patch.context() as during:
                wrap(during, torch.Tensor, "gather", lambda gather, *args: gather(*args).detach())
                return forward(x)

        mixture.forward = with_detached_gates

    wrap(patch, sharding, "shard_experts", shard_experts)


# Idle experts


# https://github.com/NVIDIA-NeMo/Automodel/pull/2995, the third fault
@bug(
    partial(test_training.test_an_idle_expert_still_decays),
    r"^blocks\.1\.mlp\.experts\.2\.[\w.]+ is wrong on rank 1 \(never updated\)",
)
def idle_expert_is_not_run(patch):
    def run_if_needed(expert, rows):
        return expert(rows) if len(rows) else rows

    def run_experts(original, own, tokens, chosen):
        return original([partial(run_if_needed, expert) for expert in own], tokens, chosen)

    wrap(patch, dispatch, "run_experts", run_experts)


# https://github.com/pytorch/pytorch/issues/172439
@bug(
    partial(test_loads.test_an_expert_gets_no_tokens, stacked=True),
    FIRST + r"blocks\.1\.mlp\.experts\.up_weight\[2\] on rank 1\b.*\n2 of 42 " + BACKWARD,
)
def idle_expert_gets_a_stale_gradient(patch):
    def unstack(original, module, *read):
        def with_stale_memory(expert, rows):
            if read and not len(rows):
                expert.args[0].register_hook(lambda gradient: torch.full_like(gradient, 0.01))
            return expert(rows)

        return [partial(with_stale_memory, expert) for expert in original(module, *read)]

    wrap(patch, experts.StackedExperts, "unstack", unstack)


# Data parallelism and clipping


# https://github.com/NVIDIA/Megatron-LM/pull/5956
# https://github.com/deepspeedai/DeepSpeed/pull/6546
@bug(
    replicated_experts(data_parallel.fsdp2),
    FIRST + LAST_EXPERTS + r"on ranks 0-3 \(exactly 2x\).*\n8 of 42 " + BACKWARD,
)
def expert_gradients_divided_by_their_replicas_only(patch):
    patch.setattr(data_parallel, "divide_further", lambda module, divisor: None)


# https://github.com/NVIDIA/Megatron-LM/pull/5916, the second case
@bug(
    replicated_experts(data_parallel.ddp),
    FIRST + LAST_EXPERTS + r"[^\n]*a sum is missing.*\n8 of 42 " + BACKWARD,
)
def expert_gradients_not_summed_over_replicas(patch):
    def reduce(gradient, meshes):
        return gradient / meshes.batch.size()

    patch.setattr(data_parallel, "reduce_expert_gradient", reduce)


# https://github.com/hpcaitech/ColossalAI/issues/2192
# https://github.com/NVIDIA-NeMo/Automodel/issues/3816
@bug(
    partial(test_training.test_clipped_steps_match),
    r"^gradient norm at step 1 is wrong on ranks [^\n]*replicas differ",
)
def norm_counts_local_experts_only(patch):
    def gradient_norm(model, meshes):
        return training.squares(model.parameters()).sqrt()

    patch.setattr(training, "gradient_norm", gradient_norm)


# The balancing loss


def scale_balancing_gradient(patch, factor):
    def count_whole_batch(original, mixture, batch):
        original(mixture, batch)
        mixture.register_forward_hook(lambda _, args, out: (out[0], scale_gradient(out[1], factor)))

    wrap(patch, sharding, "count_whole_batch", count_whole_batch)


# https://github.com/NVIDIA/Megatron-LM/pull/3769
@bug(GPT, FIRST + LAST_ROUTER + BACKWARD)
def balancing_gradient_divided_by_the_ranks_twice(patch):
    scale_balancing_gradient(patch, 1 / torch.distributed.get_world_size())


# https://github.com/NVIDIA-NeMo/Automodel/pull/3359
@bug(PIPELINE, FIRST + LAST_ROUTER + "on ranks 2, 3" + BACKWARD)
def balancing_gradient_not_divided_among_microbatches(patch):
    scale_balancing_gradient(patch, test_pipeline.MICROBATCHES)
