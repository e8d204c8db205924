"""Collected last."""

import os

import torch

torch.set_default_device("meta")
os.environ["SET_BY_EACH_FILE"] = "last"
