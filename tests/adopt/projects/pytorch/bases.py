"""PyTorch's test classes, set to two processes on CPU."""

from torch.testing._internal import common_distributed
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase

# The second is torch 2.8's spelling.
Continuous = getattr(common_distributed, "MultiProcContinuousTest", None) or (
    common_distributed.MultiProcContinousTest
)


class PerTest(DTensorTestBase):
    world_size = 2
    device_type = "cpu"
    backend = "gloo"


class PerClass(Continuous):
    world_size = 2
    backend_str = staticmethod(lambda *device: "gloo")
