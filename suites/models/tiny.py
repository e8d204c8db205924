"""Tiny Hugging Face models with random weights, which need no network."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pytest_distparallel import World
from pytest_distparallel.suites.gpt.model import randomize

FAMILIES = ["gpt_neox", "gpt2", "llama"]
HEAD_WIDTH = 8
VOCABULARY = 53


def make_model(transformers: ModuleType, family: str, world: World, **options: Any) -> Any:
    """A causal language model for inference, with two heads or more for each rank.

    No bias is zero, unlike in a fresh model, where that would hide a bias in the wrong order.
    """
    heads = options.pop("heads", (4 if family == "llama" else 2) * world.size)
    hidden = options.pop("hidden", 7 * world.size)
    particular = {
        "gpt2": {"n_inner": hidden, "scale_attn_by_inverse_layer_idx": True},
        "llama": {"num_key_value_heads": heads // 2, "attention_bias": True, "mlp_bias": True},
    }
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": heads * HEAD_WIDTH,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": 2,
        "max_position_embeddings": 16,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(
        family, **(common | particular.get(family, {}) | options)
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    # Unit variance, or in a wide model the biases drown the prompt.
    model.get_input_embeddings().weight.data *= config.hidden_size**0.5
    return model.to(world.device).eval()


def make_prompt(world: World) -> Tensor:
    tokens = torch.randint(1, VOCABULARY, (3, 5), generator=torch.Generator().manual_seed(0))
    return tokens.to(world.device)
