"""ROCm/pytorch#3194

Offloaded weights go to the GPU on a transfer stream, and the default stream computes with them
without waiting for it. The maintainer's fix is a wait on each side of the copy, and record_stream.
"""

import torch


def upload(host, transfer, ordered):
    compute = torch.cuda.current_stream()
    if ordered:
        transfer.wait_stream(compute)
    with torch.cuda.stream(transfer):
        weight = host.to("cuda", non_blocking=True)
    if ordered:
        compute.wait_stream(transfer)
        weight.record_stream(compute)
    return weight


def check(world, ordered):
    layers = [(torch.randn(32, 32) / 6).pin_memory() for _ in range(3)]
    expected = torch.randn(4, 32)
    x, transfer = expected.cuda(), torch.cuda.Stream()
    resident = []  # nothing is freed, so the missing wait is the only fault
    for host in layers:
        resident.append(upload(host, transfer, ordered))
        x = torch.tanh(x @ resident[-1])
        expected = torch.tanh(expected @ host)
    torch.testing.assert_close(x.cpu(), expected)


def test_faulty(world):
    check(world, ordered=False)


def test_fixed(world):
    check(world, ordered=True)
