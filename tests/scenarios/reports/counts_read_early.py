"""vllm-project/vllm#36013

One step copies its counts of accepted tokens to pinned memory without blocking, and the next reads
them through a NumPy view with no synchronization in between. The fix waits on an event first.
"""

import torch


class Runner:
    def __init__(self, requests, wait_for_copy):
        self.accepted = torch.zeros(requests, dtype=torch.int64, pin_memory=True)
        self.accepted_array = self.accepted.numpy()
        self.copied = torch.cuda.Event() if wait_for_copy else None

    def finish_step(self, sampled):
        self.accepted.copy_((sampled >= 0).sum(dim=1), non_blocking=True)
        if self.copied is not None:
            self.copied.record()

    def prepare_step(self, lengths):
        if self.copied is not None:
            self.copied.synchronize()
        return lengths + self.accepted_array


def check(world, wait_for_copy):
    steps = torch.tensor([[[5, 9, -1], [7, -1, -1]], [[3, 4, 8], [2, 6, -1]]]).cuda()  # -1: refused
    runner, lengths = Runner(2, wait_for_copy), [10, 20]
    for sampled in steps:
        runner.finish_step(sampled)
        lengths = runner.prepare_step(lengths)
    assert lengths.tolist() == [15, 23]


def test_faulty(world):
    check(world, wait_for_copy=False)


def test_fixed(world):
    check(world, wait_for_copy=True)
