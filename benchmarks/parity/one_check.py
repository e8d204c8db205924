"""Under torchrun: times one check of a pretrained model, sharded by FSDP2."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from pytest_distparallel.parity import Reference

seconds: dict[str, float] = {}


@contextmanager
def timing(name: str) -> Iterator[None]:
    dist.barrier()
    start = time.perf_counter()
    yield
    taken = time.perf_counter() - start
    seconds[name] = min(taken, seconds.get(name, taken))


def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).eval()
    tokens = torch.randint(model.config.vocab_size, tuple(map(int, sys.argv[2:])))
    for _ in range(3):
        with timing("pass"):
            if dist.get_rank() == 0:
                loss_fn(model, tokens).backward()
        model.zero_grad()
    with timing("made"):
        reference = Reference(model, tokens, loss_fn)
    fully_shard(model)
    loss = loss_fn(model, tokens)
    loss.backward()
    with timing("check"):
        reference.assert_matches(model, loss)
    if dist.get_rank() == 0:
        print(json.dumps(seconds), flush=True)
    dist.barrier()
    # FSDP2 keeps the group alive, and gloo aborts if its thread frees a tensor as Python exits.
    os._exit(0)


if __name__ == "__main__":
    main()
