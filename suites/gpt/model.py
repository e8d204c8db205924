"""A small GPT with no distributed code in it.

It is awkward on purpose, because tidy models hide sharding bugs: no bias is zero, no norm weight
is one, the dimensions differ from one another, the vocabulary is odd and attention depends on
the layer's index.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class GPTConfig:
    """The defaults shard two ways. `fitting` gives sizes for any other layout."""

    vocabulary: int = 53
    context: int = 10
    width: int = 20
    hidden: int = 44
    heads: int = 4
    head_width: int = 6
    layers: int = 2
    queries_per_key: int = 1
    """Above 1, grouped-query attention."""
    fused_qkv: bool = False
    """One projection that holds all of Q, then all of K, then all of V."""
    tied: bool = False
    causal: bool = True
    checkpoint: bool = False
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.heads % self.queries_per_key:
            raise ValueError(
                f"queries_per_key={self.queries_per_key} must divide heads={self.heads}"
            )

    @property
    def key_heads(self) -> int:
        return self.heads // self.queries_per_key

    @classmethod
    def fitting(cls, tp: int = 1, stages: int = 1, **options: Any) -> GPTConfig:
        """A config that `tp` ranks can shard and `stages` stages can split. `options` win."""
        sized = cls(
            context=tp * math.ceil(cls.context / tp),
            hidden=tp * math.ceil(cls.hidden / tp),
            heads=max(cls.heads, 2 * tp),
            layers=max(cls.layers, stages),
        )
        return replace(sized, **options)


def count_positions(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device)


def attend(query: Tensor, key: Tensor, value: Tensor, *, causal: bool, scale: float) -> Tensor:
    """On (rows, heads, positions, features). Neighbouring query heads may share a key head."""
    repeats = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    return F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale)


class Embeddings(nn.Module):
    """Replace `locate` if the tokens are only part of a sequence."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.locate: Callable[[Tensor], Tensor] = count_positions

    def forward(self, tokens: Tensor) -> Tensor:
        positions = self.locate(tokens)
        return self.tokens(tokens) + self.positions(positions)


class Attention(nn.Module):
    """Takes the number of heads from its projections, so it runs on any whole share of them.

    Only `attend` mixes positions: replace it if the input is only part of a sequence.
    """

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
        if config.fused_qkv:
            self.qkv = nn.Linear(config.width, queries + 2 * keys)
        else:
            self.query = nn.Linear(config.width, queries)
            self.key = nn.Linear(config.width, keys)
            self.value = nn.Linear(config.width, keys)
        self.output = nn.Linear(queries, config.width)
        self.attend: Callable[..., Tensor] = attend

    def forward(self, x: Tensor) -> Tensor:
        head_width = self.config.head_width
        query, key, value = (
            projected.unflatten(-1, (-1, head_width)).transpose(1, 2)
            for projected in self._project(x)
        )
        scale = 1 / math.sqrt(head_width * (1 + self.layer))
        mixed = self.attend(query, key, value, causal=self.config.causal, scale=scale)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        if not self.config.fused_qkv:
            return self.query(x), self.key(x), self.value(x)
        fused = self.qkv(x)
        keys = fused.shape[-1] // (self.config.queries_per_key + 2)
        return fused.split([keys * self.config.queries_per_key, keys, keys], dim=-1)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.hidden)
        self.down = nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = Attention(config, layer)
        self.mlp_norm = nn.LayerNorm(config.width)
        self.mlp = MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        if self.config.checkpoint:
            return checkpoint(self._layers, x, use_reentrant=False)
        return self._layers(x)

    def _layers(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """Tokens of shape (rows, positions) to logits of shape (rows, positions, vocabulary)."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = Embeddings(config)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tied:
            self.head.weight = self.embed.tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def randomize(module: nn.Module, seed: int = 0) -> None:
    """Give every parameter awkward values that depend on the seed alone, not on the device."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(values / math.sqrt(parameter.shape[-1]))
            else:
                parameter.copy_(0.2 * values + (1 if name.endswith("weight") else 0))


def make_model(config: GPTConfig, device: torch.device, seed: int = 0) -> GPT:
    """The same GPT on every rank."""
    model = GPT(config)
    randomize(model, seed)
    # Moving to a device from outside torch makes new parameters, one for each use.
    model.to(device, config.dtype).tie_weights()
    return model
