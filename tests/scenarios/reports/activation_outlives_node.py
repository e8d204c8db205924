"""meta-pytorch/torchtune#1936, which fixes meta-pytorch/torchtune#1867

An offloaded activation comes back on a side stream, which then waits only for the backward node
that asked for it. Checkpointing hands it to later nodes too, so the next upload can take its memory
while they read it. The fix is record_stream for an activation that outlives its node.
"""

import copy

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


class Offloader:
    """Runs checkpointed blocks, and keeps each one's input on the host until backward."""

    def __init__(self, record):
        self.record = record
        self.side = torch.cuda.Stream()
        self.fetched = []

    def run(self, block, x):
        with saved_tensors_hooks(self.pack, self.unpack):
            y = checkpoint(block, x, use_reentrant=False)
        y.grad_fn.register_hook(self.release)  # this node triggers the recomputation
        return y

    def pack(self, tensor):
        if not tensor.is_cuda:
            return tensor, False
        host = torch.empty(tensor.shape, pin_memory=True)
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            host.copy_(tensor.detach(), non_blocking=True)
        tensor.record_stream(self.side)
        return host, True

    def unpack(self, packed):
        host, offloaded = packed
        if not offloaded:
            return host
        with torch.cuda.stream(self.side):
            tensor = host.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(self.side)
        self.fetched.append(tensor)
        return tensor

    def release(self, grad_inputs, grad_outputs):
        compute = torch.cuda.current_stream()
        if self.record:
            for tensor in self.fetched:
                tensor.record_stream(compute)
        else:
            self.side.wait_event(compute.record_event())
        self.fetched.clear()


def check(world, record):
    reference = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)))
    model, batch = copy.deepcopy(reference).cuda(), torch.randn(8, 16)
    reference(batch).square().mean().backward()
    offloader, x = Offloader(record), batch.cuda()
    for block in model:
        x = offloader.run(block, x)
    x.square().mean().backward()
    for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.grad.cpu(), expected.grad)


def test_faulty(world):
    check(world, record=False)


def test_fixed(world):
    check(world, record=True)
