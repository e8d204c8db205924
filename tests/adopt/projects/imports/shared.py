"""A helper that several files import."""

import os

import torch

torch.set_float32_matmul_precision("medium")
FLAVOUR = os.environ.get("ADOPTED_FLAVOUR", "plain")
NAMES = []
