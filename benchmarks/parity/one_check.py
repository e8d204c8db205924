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
from transformers import AutoModelForCausalLM, AutoTokenizer

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference

# Real text gives peaked predictions, whose rounding is harder to judge than random tokens'.
TEXT = "A sharded model must give the loss and the gradients of the whole one, on every rank. "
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
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).eval()
    rows, length = map(int, sys.argv[2:])
    text = AutoTokenizer.from_pretrained(sys.argv[1])(TEXT * length).input_ids
    tokens = torch.tensor(text[: rows * length]).view(rows, length)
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
    false_alarm = False
    with timing("check"):
        try:
            reference.assert_matches(model, loss)
        except WrongResult:
            false_alarm = True
    if dist.get_rank() == 0:
        print(json.dumps(seconds | {"false alarm": false_alarm}), flush=True)
    dist.barrier()
    # FSDP2 keeps the group alive, and gloo aborts if its thread frees a tensor as Python exits.
    os._exit(0)


if __name__ == "__main__":
    main()
