"""Has effects of its own, one of them just like that of a file before it."""

import os
import warnings

import torch
from torch.testing._internal.common_distributed import MultiProcessTestCase

torch.set_grad_enabled(False)
torch.set_num_threads(3)
warnings.filterwarnings("error", "from a worker")
torch.nn.Tanh.forward = lambda self, tensor: tensor
os.environ["SET_BY_EACH_FILE"] = "own"


class TestOwnEffects(MultiProcessTestCase):
    world_size = 1

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_own_effects_stay(self):
        assert not torch.is_grad_enabled()
        assert torch.get_num_threads() == 3
        assert torch.nn.Tanh()(torch.ones(1)).item() == 1
        assert os.environ["SET_BY_EACH_FILE"] == "own"
        with self.assertRaises(UserWarning):
            warnings.warn("from a worker", stacklevel=1)
