"""Running a language model, and checking that sharding leaves what it generates alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.models.planner import shard

NEW_TOKENS = 6


@torch.no_grad()
def logits_of(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, use_cache=False).logits


def generate(model: Any, prompt: Tensor) -> Any:
    """Greedy decoding with the KV cache."""
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        use_cache=True,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )


def assert_generates_alike_when_sharded(model: Any, prompt: Tensor, mesh: DeviceMesh) -> Any:
    """Shard the model, and return what it generates.

    Equal tokens prove little, since a wrong model often makes the same choices. So each step's
    logits must also be those that the whole model gives with no cache.
    """
    __tracebackhide__ = True
    expected = generate(model, prompt).sequences
    reference = Reference(model, expected[:, :-1], lambda *run: logits_of(*run)[:, -NEW_TOKENS:])

    shard(model, mesh)
    generated = generate(model, prompt)

    reference.assert_outputs_match(model, torch.stack(generated.logits, dim=1))
    if not torch.equal(generated.sequences, expected):
        raise WrongResult(f"generated {generated.sequences.tolist()}, not {expected.tolist()}")
    return generated
