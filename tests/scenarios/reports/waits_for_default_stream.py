"""deepspeedai/DeepSpeed#7898

The stream that buckets gradients waits for the default stream, but backward makes each gradient on
the stream of its forward. The fix waits for the stream that is current in the hook.
"""

import copy

import torch
import torch.distributed as dist
from torch import nn


class Partitioner:
    """Buckets each gradient on a side stream, and leaves each rank its part of the mean."""

    def __init__(self, model, wait_for_current):
        self.side = torch.cuda.Stream()
        self.producer = torch.cuda.current_stream if wait_for_current else torch.cuda.default_stream
        sizes = [p.numel() for p in model.parameters()]
        self.bucket = torch.zeros(sum(sizes), device="cuda")
        self.part = torch.zeros(sum(sizes) // dist.get_world_size(), device="cuda")
        self.slots = dict(zip(model.parameters(), self.bucket.split(sizes), strict=True))
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(self.collect)

    def collect(self, parameter):
        self.side.wait_stream(self.producer())
        with torch.cuda.stream(self.side):
            self.slots[parameter].copy_(parameter.grad.flatten())
        parameter.grad.record_stream(self.side)
        parameter.grad = None

    def finish(self):
        with torch.cuda.stream(self.side):
            dist.reduce_scatter_single(self.part, self.bucket)
            self.part.div_(dist.get_world_size())
        torch.cuda.current_stream().wait_stream(self.side)
        return self.part


def check(world, wait_for_current):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    batch = torch.randn(4 * world.size, 8)
    model, mine = copy.deepcopy(reference).cuda(), batch.chunk(world.size)[world.rank].cuda()
    reference(batch).square().mean().backward()
    expected = torch.cat([p.grad.flatten() for p in reference.parameters()])

    partitioner = Partitioner(model, wait_for_current)
    compute = torch.cuda.Stream()
    compute.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(compute):
        model(mine).square().mean().backward()
    torch.cuda.current_stream().wait_stream(compute)
    torch.testing.assert_close(partitioner.finish().cpu(), expected.chunk(world.size)[world.rank])


def test_faulty(world):
    check(world, wait_for_current=False)


def test_fixed(world):
    check(world, wait_for_current=True)
