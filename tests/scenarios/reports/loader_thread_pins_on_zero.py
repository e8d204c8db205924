"""pytorch/pytorch#58626, fixed in facebookresearch/fairseq#3560

A read-ahead thread starts the DataLoader. A new thread's current device is 0, and the loader hands
that to its pinning thread, so every rank pins on GPU 0. The fix sets the device in the thread.
"""

import queue
import threading

import torch
from torch.utils.data import DataLoader


def read_ahead(loader, set_device):
    device, ready = torch.cuda.current_device(), queue.Queue(maxsize=2)

    def fill():
        try:
            if set_device:
                torch.cuda.set_device(device)
            for batch in loader:
                ready.put(batch)
        finally:
            ready.put(None)

    thread = threading.Thread(target=fill, daemon=True)
    thread.start()
    while (batch := ready.get()) is not None:
        yield batch
    thread.join()


def check(world, set_device):
    samples = torch.randn(12, 8)
    loader = DataLoader(samples, batch_size=4, num_workers=1, pin_memory=True)
    total = torch.zeros(8, device="cuda")
    for batch in read_ahead(loader, set_device):
        assert batch.is_pinned()
        total += batch.cuda(non_blocking=True).sum(dim=0)
    torch.testing.assert_close(total.cpu(), samples.sum(dim=0))


def test_faulty(world):
    check(world, set_device=False)


def test_fixed(world):
    check(world, set_device=True)
