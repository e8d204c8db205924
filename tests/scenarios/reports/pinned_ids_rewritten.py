"""1CatAI/1Cat-vLLM#406

Every step stages the ids of the cache blocks to clear in one pinned buffer, which it may rewrite
before the previous step's copy has read it. The fix gives each step a pinned tensor of its own.
"""

import torch


class BlockClearer:
    def __init__(self, cache, own_source):
        self.cache, self.own_source = cache, own_source
        self.staging = torch.zeros(len(cache), dtype=torch.int64, pin_memory=True)
        self.ids = torch.zeros(len(cache), dtype=torch.int64, device="cuda")

    def clear(self, blocks):
        if self.own_source:
            ids = torch.tensor(blocks, pin_memory=True).cuda(non_blocking=True)
        else:
            count = len(blocks)
            self.staging[:count] = torch.tensor(blocks)
            ids = self.ids[:count].copy_(self.staging[:count], non_blocking=True)
        self.cache.index_fill_(0, ids, 0)


def check(world, own_source):
    cache = torch.ones(8, 16, device="cuda")
    clearer = BlockClearer(cache, own_source)
    for blocks in [1, 2], [5, 7]:
        clearer.clear(blocks)
    assert cache.amax(dim=1).tolist() == [1, 0, 0, 1, 1, 0, 1, 0]


def test_faulty(world):
    check(world, own_source=False)


def test_fixed(world):
    check(world, own_source=True)
