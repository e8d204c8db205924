"""Each test passes under the class's own harness."""

import json
import logging
import os
import warnings

import shared
import torch
import torch._dynamo.config
from shared import FLAVOUR
from torch.testing._internal.common_distributed import MultiProcessTestCase

MADE_AT_IMPORT = torch.ones(1)
RANK_AT_IMPORT = os.environ.get("LOCAL_RANK")


class TestPlain(MultiProcessTestCase):
    world_size = 1

    def setUp(self):
        super().setUp()
        os.environ["ADOPTED_FLAVOUR"] = "spicy"
        self.addCleanup(os.environ.pop, "ADOPTED_FLAVOUR")
        self._spawn_processes()

    def test_only_own_imports_count(self):
        assert torch.is_grad_enabled()
        assert torch.get_default_dtype() == MADE_AT_IMPORT.dtype == torch.float32
        assert torch.empty(1).device.type == "cpu"
        assert not torch.are_deterministic_algorithms_enabled()
        assert torch.get_num_threads() != 5
        assert torch.backends.mkldnn.enabled
        assert not torch._dynamo.config.suppress_errors
        assert str(torch.tensor(0.125)) == "tensor(0.1250)"
        assert logging.root.isEnabledFor(logging.ERROR)
        warnings.warn("from a worker", stacklevel=1)

        assert torch.full((1,), 2).item() == 2
        assert torch.nn.ReLU()(-torch.ones(1)).item() == 0
        assert not hasattr(json, "patched")
        assert not hasattr(torch, "patched_by_a_hook")
        assert not shared.NAMES

        assert torch.get_float32_matmul_precision() == "medium"
        assert not torch.is_anomaly_enabled()
        import late  # noqa: F401

        assert torch.is_anomaly_enabled()

        assert os.environ["SET_BY_CONFTEST"] == "inherited"
        assert FLAVOUR == "spicy"
        assert RANK_AT_IMPORT is None
        assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"} & os.environ.keys()
