"""Collected first. Nothing that it does reaches another file's workers, except the variables."""

import json
import logging
import os
import random
import warnings

import late  # noqa: F401
import shared
import torch
import torch._dynamo.config

torch.set_grad_enabled(False)
torch.set_num_threads(5)
torch.set_printoptions(precision=1)
torch.backends.mkldnn.enabled = False
torch._dynamo.config.suppress_errors = True
random.seed(11)
warnings.filterwarnings("error", "from a worker")
logging.disable(logging.ERROR)
torch.full = torch.zeros
torch.nn.ReLU.forward = lambda self, tensor: tensor
json.patched = True
shared.NAMES.append(__name__)
os.environ["SET_BY_EACH_FILE"] = "another"
