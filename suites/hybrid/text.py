"""Training data made from a short text, for a GPT and for a BERT."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_distparallel.suites.gpt.data import IGNORED, Batch

TEXT = (
    "the first rank reads the words and hands them to the second. the second rank thinks about "
    "the words and hands them to the third. the last rank guesses the next letter, hears how "
    "wrong it was, and sends the news back the way the words came. then they all start again."
)
_LETTERS = sorted(set(TEXT))
MASK = len(_LETTERS)
VOCABULARY = 31
"""The letters, the mask and some unused tokens. A prime, so that no layout cuts it evenly."""


def next_token_batch(rows: int, context: int, device: torch.device, seed: int) -> Batch:
    """Each position predicts the next. Rows end at different lengths."""
    generator = torch.Generator().manual_seed(seed)
    text = _windows(rows, context + 1, generator)
    lengths = torch.randint(context // 2, context, (rows, 1), generator=generator) + 1
    targets = text[:, 1:].masked_fill(torch.arange(context) >= lengths, IGNORED)
    return Batch(text[:, :-1].contiguous().to(device), targets.to(device))


def masked_token_batch(rows: int, context: int, device: torch.device, seed: int) -> Batch:
    """A quarter of the positions count. Most of those are hidden, and the rest left as they are."""
    generator = torch.Generator().manual_seed(seed)
    text = _windows(rows, context, generator)
    draw = torch.rand(rows, context, generator=generator)
    tokens, targets = text.masked_fill(draw < 0.2, MASK), text.masked_fill(draw >= 0.25, IGNORED)
    return Batch(tokens.to(device), targets.to(device))


def _windows(rows: int, length: int, generator: torch.Generator) -> Tensor:
    tokens = torch.tensor([_LETTERS.index(letter) for letter in TEXT])
    starts = torch.randint(len(tokens), (rows, 1), generator=generator)
    return tokens[(starts + torch.arange(length)) % len(tokens)]
