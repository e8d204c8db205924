"""Which Hugging Face model families can be sharded, and how. The keys are `config.model_type`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """Patterns for the names of linear layers, in which `*` also matches dots."""

    columns: tuple[str, ...] = ()
    """Split by output feature. That suits a fused projection stored head by head, too."""
    rows: tuple[str, ...] = ()
    """Split by input feature, and summed over the ranks."""
    blocked: tuple[str, ...] = ()
    """Fused projections that hold all of Q, then all of K, then all of V."""
    widths: tuple[str, ...] = ()
    """Attributes, as `pattern.attribute`, that hold a width which sharding divides."""


PLANS = {
    "gpt2": Plan(
        columns=("*.mlp.c_fc",),
        rows=("*.attn.c_proj", "*.mlp.c_proj"),
        blocked=("*.attn.c_attn",),
        widths=("*.attn.split_size",),
    ),
    "gpt_neox": Plan(
        columns=("*.attention.query_key_value", "*.mlp.dense_h_to_4h"),
        rows=("*.attention.dense", "*.mlp.dense_4h_to_h"),
    ),
    "llama": Plan(
        columns=("*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj"),
        rows=("*.o_proj", "*.down_proj"),
    ),
}

_FIXED_WIDTH = "its attention reshapes the heads to the width of its input"

# No plan can be right for these, so the caller's own is refused too.
UNSUPPORTED = {
    "bloom": "its position bias is built for all heads, outside the linear layers",
    "codegen": "it packs Q, K and V in four fixed groups",
    "deberta": "the biases of its fused projection are separate parameters",
    "deberta-v2": "its attention fixes the number of heads, so shards would give narrower ones",
    "fsmt": _FIXED_WIDTH,
    "led": _FIXED_WIDTH,
    "longformer": _FIXED_WIDTH,
    "xlnet": "its attention weights are bare three-dimensional parameters",
}
