"""Tests on MultiProcContinuousTest, which run in the order of their names."""

import os
import sys

import torch
import torch.distributed as dist
from bases import PerClass
from torch.testing._internal.common_distributed import TEST_SKIPS

seen = []


class TestFirst(PerClass):
    def test_1_leaves_state(self):
        seen.append(self.pg)
        dist.new_group([0])
        torch.set_default_dtype(torch.float64)

    def test_2_skips(self):
        sys.exit(TEST_SKIPS["odd_worldsize"].exit_code)

    def test_3_finds_state(self):
        assert seen == [dist.group.WORLD]
        assert torch.get_default_dtype() == torch.float64

    def test_4_fails(self):
        assert self.rank == 0
        dist.barrier()

    def test_5_runs_after_a_failure(self):
        assert not seen
        seen.append(self.pg)
        dist.barrier()
        with open(f"rank{self.rank}.pid", "w") as file:
            file.write(str(os.getpid()))


class TestSecond(PerClass):
    def test_class_has_new_ranks(self):
        assert not seen
        with open(f"rank{self.rank}.pid") as file, self.assertRaises(ProcessLookupError):
            os.kill(int(file.read()), 0)


class TestSubclass(TestSecond):
    world_size = 3
    test_class_has_new_ranks = None

    def test_subclass_has_its_own_size(self):
        assert (self.world_size, dist.get_world_size()) == (3, 3)


class TestStuck(PerClass):
    def test_class_deadlocks(self):
        dist.recv(torch.zeros(1), src=1 - self.rank)


class TestCannotJoin(PerClass):
    @classmethod
    def _init_pg(cls, *arguments):
        sys.exit(TEST_SKIPS["backend_unavailable"].exit_code)

    def test_skipped_while_joining(self):
        pass
