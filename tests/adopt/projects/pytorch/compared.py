"""Run under both harnesses. Each test costs PyTorch's own two fresh interpreters."""

import unittest

import torch
import torch.distributed as dist
from bases import PerClass, PerTest
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.common_distributed import skip_if_lt_x_gpu
from torch.testing._internal.distributed._tensor.common_dtensor import with_comms


def check_the_compilers_setting():
    assert torch.__version__ < "2.16" or torch._dynamo.config.nested_graph_breaks


class TestPerTest(PerTest):
    @with_comms
    def test_passes(self):
        check_the_compilers_setting()
        whole = torch.randn(4, 4)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual((sharded @ sharded).full_tensor(), whole @ whole)

    @skip_if_lt_x_gpu(8)
    def test_skips_by_exit_code(self):
        pass

    @unittest.skip("not today")
    def test_skips_by_decorator(self):
        pass


class TestPerClass(PerClass):
    def test_sums(self):
        check_the_compilers_setting()
        total = torch.ones(1)
        dist.all_reduce(total)
        self.assertEqual(total.item(), 2)
