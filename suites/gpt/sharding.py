"""Tensor parallelism for the GPT, with DTensor.

Attention runs on plain local shards, since not every device can run it on DTensors. So does the
residual stream, which lets pipeline stages send it as it is.
"""

from __future__ import annotations

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from pytest_distparallel.suites.gpt.model import GPT
from pytest_distparallel.suites.gpt.staging import Stage


class Replicated(ParallelStyle):
    """Keeps a module whole, as DTensors: clipping refuses a mix of those and plain tensors."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.register_forward_pre_hook(lambda _, args: DTensor.from_local(args[0], device_mesh))
        module.register_forward_hook(lambda _, args, output: output.to_local())
        for name, parameter in list(module.named_parameters()):
            whole = DTensor.from_local(parameter.detach(), device_mesh)
            module.register_parameter(name, nn.Parameter(whole, parameter.requires_grad))
        return module


def make_plan(
    *, sequence_parallel: bool = False, loss_parallel: bool = False
) -> dict[str, ParallelStyle]:
    """The style of each module of a whole GPT."""
    residual = Shard(1) if sequence_parallel else Replicate()
    norm = SequenceParallel() if sequence_parallel else Replicated()
    # One DTensor feeds Q, K and V, so their input gradients are summed by one collective.
    gather = PrepareModuleInput(input_layouts=residual, desired_input_layouts=Replicate())
    return {
        "embed.tokens": RowwiseParallel(input_layouts=Replicate()),
        "embed.positions": Replicated(),
        "embed": PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=residual),
        "blocks.*.attention_norm": norm,
        "blocks.*.attention": gather,
        "blocks.*.attention.query": ColwiseParallel(),
        "blocks.*.attention.key": ColwiseParallel(),
        "blocks.*.attention.value": ColwiseParallel(),
        "blocks.*.attention.output": RowwiseParallel(output_layouts=residual),
        "blocks.*.mlp_norm": norm,
        "blocks.*.mlp": gather,
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=residual),
        "norm": norm,
        "head": ColwiseParallel(
            input_layouts=residual,
            output_layouts=Shard(-1) if loss_parallel else Replicate(),
            use_local_output=not loss_parallel,
        ),
    }


def shard(
    model: GPT | Stage,
    mesh: DeviceMesh,
    *,
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
) -> None:
    """Shard a GPT, or one stage of it, in place over a one-dimensional mesh.

    With `loss_parallel` the logits stay sharded: compute the loss and call backward inside
    `torch.distributed.tensor.parallel.loss_parallel()`.
    """
    config = model.config
    if config.fused_qkv:
        raise ValueError("this plan needs separate projections: use fused_qkv=False")
    if config.key_heads % mesh.size():
        raise ValueError(
            f"{mesh.size()} ranks cannot share {config.key_heads} key heads: "
            f"use GPTConfig.fitting(tp={mesh.size()})"
        )
    held = {name for name, _ in model.named_children()}
    plan = make_plan(sequence_parallel=sequence_parallel, loss_parallel=loss_parallel)
    plan = {path: style for path, style in plan.items() if path.split(".")[0] in held}
    # Every rank built the same weights, so each can cut its own shard.
    parallelize_module(model, mesh, plan, src_data_rank=None)
    if config.tied and {"embed", "head"} <= held:
        model.head.weight = model.embed.tokens.weight
