"""OpenNMT/OpenNMT-py#2295

A buffer of gradients is divided and unpacked while its asynchronous all-reduce, which nobody waits
for, may still run. The fix makes the call synchronous.
"""

import torch
import torch.distributed as dist


def average(gradients, buffer, synchronous):
    sizes = [g.numel() for g in gradients]
    used = buffer[: sum(sizes)]
    for slot, gradient in zip(used.split(sizes), gradients, strict=True):
        slot.copy_(gradient.flatten())
    dist.all_reduce(used, async_op=not synchronous)
    buffer.div_(dist.get_world_size())
    for slot, gradient in zip(used.split(sizes), gradients, strict=True):
        gradient.copy_(slot.view_as(gradient))


def check(world, synchronous):
    gradients = [torch.full(shape, world.rank + 1.0).cuda() for shape in [(8, 8), (8,), (4, 8)]]
    average(gradients, torch.zeros(256, device="cuda"), synchronous)
    for gradient in gradients:
        torch.testing.assert_close(gradient.cpu(), torch.full(gradient.shape, (world.size + 1) / 2))


def test_faulty(world):
    check(world, synchronous=False)


def test_fixed(world):
    check(world, synchronous=True)
