"""The GPT sharded by hand, in Megatron-LM's way."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import Shard

from pytest_distparallel.parity import Fused, Shards
from pytest_distparallel.suites.gpt.model import GPT, MLP, Attention, Block, GPTConfig
from pytest_distparallel.suites.gpt.staging import Stage
from pytest_distparallel.suites.megatron import mappings
from pytest_distparallel.suites.megatron.cross_entropy import vocab_parallel_cross_entropy
from pytest_distparallel.suites.megatron.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    SharedLinear,
    VocabParallelEmbedding,
)


@dataclass(frozen=True)
class TensorParallel:
    """One way to shard GPTs of one config."""

    config: GPTConfig
    group: ProcessGroup
    sequence_parallel: bool = False

    def shard(self, model: GPT | Stage) -> None:
        """In place. The logits come out sharded by vocabulary."""
        for block in [module for module in model.modules() if isinstance(module, Block)]:
            self.shard_attention(block.attention)
            self.shard_mlp(block.mlp)
        if hasattr(model, "embed"):
            _replace(model.embed, tokens=VocabParallelEmbedding(model.embed.tokens, self.group))
            if self.sequence_parallel:
                model.embed.register_forward_hook(self._split_sequence)
        if hasattr(model, "head"):
            _replace(model, head=self._column(model.head, padded=True))
            if self.config.tied and hasattr(model, "embed"):
                model.head.weight = model.embed.tokens.weight

    def shard_attention(self, attention: Attention) -> None:
        _replace(attention, output=self._row(attention.output))
        if self.config.fused_qkv:
            _replace(attention, qkv=self._column(attention.qkv, sections=self._qkv_sections))
            return
        build = self._shared if self.config.key_heads == 1 else self._column
        _replace(attention, query=self._column(attention.query))
        _replace(attention, key=build(attention.key), value=build(attention.value))

    def shard_mlp(self, mlp: MLP) -> None:
        _replace(mlp, up=self._column(mlp.up), down=self._row(mlp.down))

    def token_loss(self, logits: Tensor, targets: Tensor, count: float) -> Tensor:
        """These rows' share of a mean over `count` targets."""
        losses = vocab_parallel_cross_entropy(logits, targets, self.group, self.config.vocabulary)
        return losses.sum() / count

    def partial_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Whole parameters that saw only this rank's part of the sequence."""
        if not self.sequence_parallel:
            return {}
        return {
            f"{path}.{name}": parameter
            for path, module in model.named_modules()
            for name, parameter in module.named_parameters(recurse=False)
            if isinstance(module, nn.LayerNorm)
            or (isinstance(module, RowParallelLinear) and name == "bias")
        }

    def sum_partial_gradients(self, model: nn.Module) -> None:
        """Call once, after the last backward pass of a step."""
        mappings.sum_gradients(self.partial_parameters(model).values(), self.group)

    @property
    def shards(self) -> Shards:
        """The layout, as the parity checks take it."""

        def unpadded(rows: Tensor) -> Tensor:
            return rows[: self.config.vocabulary]

        rows, columns = (self.group, [Shard(0)]), (self.group, [Shard(1)])
        shards: Shards = {
            "embed.tokens.weight": (*rows, unpadded),
            "head.*": (*rows, unpadded),
            "*.attention.output.weight": columns,
            "*.mlp.up.*": rows,
            "*.mlp.down.weight": columns,
        }
        if self.config.fused_qkv:
            return {**shards, "*.qkv.*": (self.group, [Fused(0, self._qkv_sections)])}
        split = ["query"] if self.config.key_heads == 1 else ["query", "key", "value"]
        return {**shards, **{f"*.{name}.*": rows for name in split}}

    @property
    def _qkv_sections(self) -> list[int]:
        heads = [self.config.heads, self.config.key_heads, self.config.key_heads]
        return [count * self.config.head_width for count in heads]

    def _column(
        self, dense: nn.Linear, *, padded: bool = False, sections: list[int] | None = None
    ) -> nn.Module:
        return ColumnParallelLinear(
            dense,
            self.group,
            sequence_parallel=self.sequence_parallel,
            padded=padded,
            sections=sections,
        )

    def _row(self, dense: nn.Linear) -> nn.Module:
        return RowParallelLinear(dense, self.group, sequence_parallel=self.sequence_parallel)

    def _shared(self, dense: nn.Linear) -> nn.Module:
        return SharedLinear(dense, self.group, sequence_parallel=self.sequence_parallel)

    def _split_sequence(self, module: nn.Module, args: object, output: Tensor) -> Tensor:
        return mappings.split(output, self.group, mappings.SEQUENCE)


def _replace(parent: nn.Module, **children: nn.Module) -> None:
    for name, child in children.items():
        parent.register_module(name, child)
