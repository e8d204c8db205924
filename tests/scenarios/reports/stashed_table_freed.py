"""meta-pytorch/torchrec#4218

An embedding table's storage is resized to nothing while a side stream still copies it to the host,
so the dense layers can get its memory and overwrite it. The fix is record_stream before the resize.
"""

import torch


class Stash:
    """Keeps a table on the host while the dense layers run."""

    def __init__(self, table, record):
        self.table, self.record = table, record
        self.host = torch.empty(table.shape, pin_memory=True)
        self.side = torch.cuda.Stream()

    def put_away(self):
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            self.host.copy_(self.table, non_blocking=True)
        if self.record:
            self.table.record_stream(self.side)
        self.table.untyped_storage().resize_(0)

    def bring_back(self):
        self.table.untyped_storage().resize_(self.host.nbytes)
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            self.table.copy_(self.host, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self.side)


def check(world, record):
    values, ids, dense = torch.randn(64, 16), torch.randint(64, (64,)), torch.randn(16, 16) / 4
    table, weight = values.cuda(), dense.cuda()
    stash = Stash(table, record)
    looked_up = table[ids.cuda()]
    stash.put_away()
    output = torch.relu(looked_up @ weight)
    stash.bring_back()
    torch.testing.assert_close(table.cpu(), values)
    torch.testing.assert_close(output.cpu(), torch.relu(values[ids] @ dense))


def test_faulty(world):
    check(world, record=False)


def test_fixed(world):
    check(world, record=True)
