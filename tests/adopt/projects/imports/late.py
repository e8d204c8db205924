"""A helper that one file imports at its top, and another inside a test."""

import torch

torch.autograd.set_detect_anomaly(True)
