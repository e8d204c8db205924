"""Sharding bugs that real frameworks have had, each planted by patching correct code.

A bug names the bundled suite test that must catch it, and what the message must say.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import RowwiseParallel

from pytest_distparallel.suites.gpt import sharding
from pytest_distparallel.suites.gpt.data import IGNORED
from pytest_distparallel.suites.gpt.staging import Stage
from pytest_distparallel.suites.megatron import (
    gpt,
    layers,
    mappings,
    test_cross_entropy,
    test_gpt,
    test_layers,
    test_mappings,
    test_training,
    training,
)
from pytest_distparallel.suites.megatron.gpt import TensorParallel
from pytest_distparallel.suites.tensor_parallel import test_gpt as test_dtensor_gpt
from pytest_distparallel.suites.tensor_parallel import test_whole_tensor_reductions


@dataclass(frozen=True)
class Bug:
    plant: Callable
    caught_by: partial
    message: str
    """A regular expression, in which a dot matches any character."""


def registry():
    """Bugs by name, and the decorator that adds one."""
    bugs = {}

    def bug(caught_by, message):
        def register(plant):
            bugs[plant.__name__] = Bug(plant, caught_by, message)
            return plant

        return register

    return bugs, bug


BUGS, bug = registry()


def wrap(patch, owner, name, replacement):
    """Replace a function with one that takes the original first."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


def megatron_gpt(variant="plain", sequence_parallel=False):
    test = test_gpt.test_loss_and_gradients_match
    return partial(test, variant=variant, sequence_parallel=sequence_parallel)


def cross_entropy(smoothing):
    return partial(test_cross_entropy.test_loss_and_gradient_match, scale=1, smoothing=smoothing)


def steps(limit):
    return partial(test_training.test_data_parallel_steps, limit=limit)


ACCUMULATION = partial(test_training.test_data_parallel_accumulation)
PIPELINE = partial(test_training.test_pipeline_accumulates_over_several_runs)
PIPELINE_CLIPPING = partial(test_training.test_pipeline_clips_by_the_global_norm)
DTENSOR_GPT = partial(test_dtensor_gpt.test_loss_and_gradients_match, sequence_parallel=False)

FIRST = "^the first wrong gradient is "
FORWARD = r".*The loss is wrong too, so look in the forward pass"
MODULE = "The first module whose output diverges is "
NO_MODULE = ".*Every module's output matches"
BACKWARD = r".*The loss matches"


# Tensor parallelism


@bug(partial(test_mappings.test_values_and_gradients, name="leave"), "^leave gave the wrong values")
def contiguous_copy_is_reduced(patch):
    def all_reduce(x, group):
        x = x.clone()
        dist.all_reduce(x.contiguous(), group=group)
        return x

    patch.setattr(mappings, "all_reduce", all_reduce)


@bug(partial(test_layers.test_row_parallel_linear), FIRST + "bias " + FORWARD)
def bias_added_before_the_sum(patch):
    def forward(original, layer, x):
        # Each rank's copy reaches the sum, and each receives the gradient once.
        return original(layer, x) + (layer.group.size() - 1) * layer.bias.detach()

    wrap(patch, layers.RowParallelLinear, "forward", forward)


@bug(
    partial(test_layers.test_row_parallel_linear_gives_a_split_sequence),
    FIRST + "batch on ranks 0-3.*1 of 3 gradients" + BACKWARD,
)
def input_gradient_gathered_after_the_product(patch):
    def forward(original, layer, x):
        y, mistaken = original(layer, x), []

        def from_local_gradient(gradient):
            product = gradient @ layer.weight.detach()
            mistaken.append(mappings.all_gather(product, layer.group, mappings.SEQUENCE))

        y.register_hook(from_local_gradient)
        x.register_hook(lambda _: mistaken.pop())
        return y

    wrap(patch, layers.RowParallelLinear, "forward", forward)


@bug(
    megatron_gpt("fused_qkv"),
    r"themselves differ.*: blocks\.0\.attention\.qkv\.weight.*wrong order",
)
def fused_qkv_cut_as_one_block(patch):
    wrap(patch, layers, "cut", lambda cut, whole, group, dim, _=None: cut(whole, group, dim))


@bug(cross_entropy(smoothing=0.3), r"\n  loss .*replicas differ")
def label_smoothing_over_the_local_vocabulary(patch):
    def loss(original, logits, targets, group, vocabulary, smoothing):
        plain = original(logits, targets, group, vocabulary)
        smooth = -logits.float().log_softmax(-1).mean(-1).masked_fill(targets == IGNORED, 0)
        return (1 - smoothing) * plain + smoothing * smooth

    wrap(patch, test_cross_entropy, "vocab_parallel_cross_entropy", loss)


@bug(megatron_gpt(), r"\n  loss .* 5\.2\d+ instead of 3\.8\d+" + NO_MODULE)
def gathered_logits_given_to_the_parallel_loss(patch):
    def loss(original, logits, targets, group, vocabulary):
        whole = mappings.gather(logits, group, -1)[..., :vocabulary]
        return original(whole, targets, group, vocabulary * group.size())

    wrap(patch, gpt, "vocab_parallel_cross_entropy", loss)


@bug(ACCUMULATION, FIRST + r"norm\." + BACKWARD)
def default_group_instead_of_the_given_one(patch):
    def sum_partial_gradients(tp, model):
        mappings.sum_gradients(tp.partial_parameters(model).values(), dist.group.WORLD)

    patch.setattr(TensorParallel, "sum_partial_gradients", sum_partial_gradients)


@bug(megatron_gpt(), FIRST + r"norm\.\w+ .*a sum is missing" + BACKWARD)
def head_input_gradient_not_summed(patch):
    def shard(original, tp, model):
        original(tp, model)
        model.head.forward = lambda x: F.linear(x, model.head.weight, model.head.bias)

    wrap(patch, TensorParallel, "shard", shard)


@bug(megatron_gpt("one_key_head"), FIRST + r"blocks\.1\.attention\.value\.\w+ .*a sum is missing")
def shared_key_and_value_gradients_not_summed(patch):
    def forward(layer, x):
        return F.linear(mappings.enter(x, layer.group), layer.weight, layer.bias)

    patch.setattr(layers.SharedLinear, "forward", forward)


@bug(megatron_gpt(), MODULE + r"blocks\.0\.mlp on ranks 0-3 \(exactly 4x\)")
def whole_mlp_still_all_reduced(patch):
    def shard_mlp(tp, mlp):
        mlp.register_forward_hook(lambda _, args, output: mappings.leave(output, tp.group))

    patch.setattr(TensorParallel, "shard_mlp", shard_mlp)


@bug(cross_entropy(smoothing=0.0), FIRST + "batch" + FORWARD)
def vocabulary_padding_not_masked(patch):
    def loss(original, logits, targets, group, vocabulary, smoothing):
        return original(logits, targets, group, logits.shape[-1] * group.size(), smoothing)

    wrap(patch, test_cross_entropy, "vocab_parallel_cross_entropy", loss)


@bug(DTENSOR_GPT, r"\n  loss .*replicas differ" + FORWARD)
def dtensor_all_reduce_removed(patch):
    def make_plan(original, **options):
        unreduced = RowwiseParallel(output_layouts=Partial())
        return {**original(**options), "blocks.*.mlp.down": unreduced}

    wrap(patch, sharding, "make_plan", make_plan)


# Sequence parallelism


@bug(megatron_gpt(sequence_parallel=True), FIRST + r"norm\.\w+ .*a sum is missing.*2 of 38")
def final_norm_left_out_of_the_sum(patch):
    def partial_parameters(original, tp, model):
        return {n: p for n, p in original(tp, model).items() if not n.startswith("norm.")}

    wrap(patch, TensorParallel, "partial_parameters", partial_parameters)


@bug(
    partial(test_mappings.test_values_and_gradients, name="enter_from_sequence"),
    "^enter_from_sequence gave the wrong values",
)
def sequence_gathered_along_the_batch(patch):
    def all_gather(original, x, group, dim):
        shape = list(x.shape)
        shape[dim] *= group.size()
        return original(x, group, 0).reshape(shape)

    wrap(patch, mappings, "all_gather", all_gather)


# Pipelines


@bug(PIPELINE, FIRST + r"blocks\.0\.mlp\.down\.bias on ranks 0, 1 \(exactly 1/2x\)")
def every_stage_rescales_the_gradient(patch):
    def forward(original, stage, x):
        y = original(stage, x)
        if y.requires_grad and not stage.is_last:
            y.register_hook(lambda gradient: gradient / test_training.MICROBATCHES)
        return y

    wrap(patch, Stage, "forward", forward)


@bug(PIPELINE, FIRST + r"head\.bias on ranks 2, 3" + BACKWARD)
def accumulated_gradients_scaled_again(patch):
    def schedule(stage, count, loss_fn, scale_grads):
        def scaled_up(*args):
            loss = loss_fn(*args)
            return loss * count - (loss * (count - 1)).detach()

        return ScheduleGPipe(stage, count, loss_fn=scaled_up, scale_grads=True)

    patch.setattr(test_training, "ScheduleGPipe", schedule)


@bug(ACCUMULATION, FIRST + r"head\.bias on ranks 0-3" + BACKWARD)
def gradients_wiped_between_microbatches(patch):
    def shard(original, tp, model):
        original(tp, model)
        model.register_forward_pre_hook(lambda module, _: module.zero_grad())

    wrap(patch, TensorParallel, "shard", shard)


@bug(PIPELINE, FIRST + r"embed\.tokens\.weight = head\.weight .*a sum is missing.*1 of 37")
def tied_gradients_not_summed(patch):
    patch.setattr(test_training, "sum_tied_gradients", lambda stages, mesh: None)


@bug(PIPELINE, MODULE + r"blocks\.1\.attention\.output on rank")
def layer_numbered_within_its_stage(patch):
    def renumber(original, stage, model, indices):
        original(stage, model, indices)
        for local, block in enumerate(stage.blocks.values()):
            block.attention.layer = local

    wrap(patch, Stage, "__init__", renumber)


@bug(PIPELINE, FIRST + r"head\.bias on ranks 2, 3" + FORWARD + NO_MODULE)
def two_messages_cross(patch):
    def sends(original, stage, microbatch):
        return [] if microbatch == 0 else original(stage, 1) + original(stage, 0)

    wrap(patch, PipelineStage, "get_fwd_send_ops", sends)


@bug(
    partial(
        test_layers.test_shards_start_as_slices_of_one_master_weight,
        kind=layers.ColumnParallelLinear,
    ),
    "^the shards of ColumnParallelLinear do not make up the master weight",
)
def shards_initialised_from_one_seed(patch):
    def cut(original, *args):
        return nn.init.normal_(original(*args), std=0.2)

    wrap(patch, layers, "cut", cut)


# Norms, clipping and data parallelism


@bug(steps("clipped"), r"\n  norm\.bias [^\n]*replicas differ")
def only_counted_gradients_are_clipped(patch):
    def clip(model, max_norm, tp):
        norm = training.gradient_norm(model, tp)
        for parameter in training.counted_parameters(model, tp):
            parameter.grad.mul_(training.clip_factor(norm, max_norm))
        return norm

    patch.setattr(training, "clip", clip)


@bug(ACCUMULATION, "^gradient norm is wrong on ranks 0-3")
def norm_counts_one_rank_only(patch):
    def counted(original, model, tp):
        return original(model, tp) if tp.rank() == 0 else [_with_zero_gradient(model)]

    wrap(patch, training, "counted_parameters", counted)


def _with_zero_gradient(model):
    parameter = nn.Parameter(torch.zeros_like(model.norm.bias))
    parameter.grad = torch.zeros_like(parameter)
    return parameter


@bug(ACCUMULATION, "^gradient norm is wrong on ranks 0-3")
def norm_counts_replicas_twice(patch):
    patch.setattr(training, "counted_parameters", lambda model, tp: list(model.parameters()))


@bug(PIPELINE_CLIPPING, r"^gradient norm at step 1 is wrong on ranks .*replicas differ")
def each_stage_clips_by_its_own_norm(patch):
    wrap(patch, training, "gradient_norm", lambda norm, model, tp, pp: norm(model, tp))


@bug(steps("clipped"), r"^loss at step 2 is wrong.*\n  head\.bias")
def clip_factor_takes_the_maximum(patch):
    patch.setattr(training, "clip_factor", lambda norm, limit: (limit / norm).clamp(min=1))


@bug(ACCUMULATION, FIRST + r"head\.bias on ranks 0-3")
def mean_of_microbatch_means(patch):
    def token_loss(original, tp, logits, targets, count):
        own_count = int((targets != IGNORED).sum())
        return original(tp, logits, targets, own_count * test_training.MICROBATCHES)

    wrap(patch, TensorParallel, "token_loss", token_loss)


@bug(ACCUMULATION, r"\n  loss .* exactly 2x.*\n  head\.bias .* exactly 2x")
def world_size_used_for_data_parallel_size(patch):
    def token_loss(original, tp, logits, targets, count):
        return original(tp, logits, targets, count / tp.group.size())

    wrap(patch, TensorParallel, "token_loss", token_loss)


def _reduce_locally(name, operation):
    def reduction(tensor):
        local = getattr(tensor.to_local(), name)()
        return DTensor.from_local(local, tensor.device_mesh, [Partial(operation)])

    return reduction


@bug(partial(test_whole_tensor_reductions.test_mean_of_uneven_shards), r"^output\.mean is wrong")
def mean_ignores_uneven_shards(patch):
    patch.setattr(DTensor, "mean", _reduce_locally("mean", "avg"), raising=False)


@bug(partial(test_whole_tensor_reductions.test_norm_of_a_partial_sum), r"^output\.norm is wrong")
def norm_taken_before_the_sum(patch):
    patch.setattr(DTensor, "norm", _reduce_locally("norm", "sum"), raising=False)
