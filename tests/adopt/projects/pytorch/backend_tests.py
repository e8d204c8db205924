"""The tests of a backend that come in torch's wheel. They need BACKEND and WORLD_SIZE."""

from torch.testing._internal.distributed import distributed_test


class TestBackend(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
