"""Tests on MultiProcessTestCase, as a project would have written them."""

import logging
import multiprocessing
import os
import signal
import sys
import time
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist
from bases import PerTest
from torch.testing._internal import common_distributed
from torch.testing._internal.common_distributed import TEST_SKIPS, MultiProcessTestCase
from torch.testing._internal.common_fsdp import FSDPTest
from torch.testing._internal.common_utils import SEED, instantiate_parametrized_tests, parametrize
from torch.testing._internal.distributed._tensor.common_dtensor import with_comms

common_distributed.TIMEOUT_OVERRIDE["test_overruns"] = 1


def note(event):
    with open("events", "a") as events:
        print(event, os.getpid(), file=events)


class TestHooks(PerTest):
    world_size = 3

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        note("setUpClass")

    def setUp(self):
        note("setUp")
        self.only_in_parent = True
        os.environ["ADOPTED_PARENT"] = str(os.getpid())
        super().setUp()

    def tearDown(self):
        super().tearDown()
        del os.environ["ADOPTED_PARENT"]
        note("tearDown")

    @parametrize("turn", [1, 2])
    def test_hooks(self, turn):
        note("body")
        assert not dist.is_initialized()
        assert not hasattr(self, "only_in_parent")
        assert os.environ["ADOPTED_PARENT"] != str(os.getpid())
        assert torch.initial_seed() == SEED


instantiate_parametrized_tests(TestHooks)


class TestVerdicts(PerTest):
    @with_comms
    def test_fails_on_one_rank(self):
        print("said by", self.rank)
        logging.getLogger("project").error("logged by %d", self.rank)
        self.assertEqual(self.rank, 0)

    def test_fails_in_a_subtest(self):
        with self.subTest("inner"):
            self.assertEqual(self.rank, 0)

    @with_comms
    def test_deadlocks(self):
        dist.recv(torch.zeros(1), src=1 - self.rank)

    def test_overruns(self):
        time.sleep(600)

    # PyTorch's harness looks only at the first process's exit code, and passes these two.
    def test_second_rank_is_killed(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_second_rank_exits(self):
        if self.rank == 1:
            sys.exit(3)

    def test_skips_with_a_reason(self):
        self.skipTest("no widget here")

    def test_second_rank_skips(self):
        if self.rank == 1:
            sys.exit(TEST_SKIPS["small_worldsize"].exit_code)

    def test_skip_hides_no_failure(self):
        if self.rank == 0:
            self.skipTest("no widget here")
        raise ValueError("the real trouble")

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)

    @unittest.expectedFailure
    def test_unexpected_success(self):
        pass

    @unittest.expectedFailure
    def test_skip_is_no_expected_failure(self):
        self.skipTest("no widget here")

    @pytest.mark.xfail(raises=RuntimeError, strict=True)
    def test_xfail_as_the_harness_raises(self):
        raise KeyError

    @pytest.mark.filterwarnings("error")
    def test_warning_is_no_error(self):
        warnings.warn("harmless", stacklevel=1)


class TestTooLarge(PerTest):
    world_size = 4

    def test_beyond_the_cap(self):
        pass


class TestFsdp(FSDPTest):
    world_size = 2

    @classmethod
    def _run(cls, *arguments, **keywords):
        # Later versions of FSDPTest skip without devices, even where they would use gloo.
        torch.accelerator.device_count = lambda: 2
        super()._run(*arguments, **keywords)

    def test_fsdp_has_its_group(self):
        self.assertEqual(self.process_group.size(), 2)


class TestNeverStarts(MultiProcessTestCase):
    def test_never_runs(self):
        raise AssertionError


class Forks(MultiProcessTestCase):
    """Forked, so that the harness's own processes cost no time."""

    world_size = 1

    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *arguments):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        super().run_test(*arguments)


class TestForks(Forks):
    def test_forked(self):
        assert multiprocessing.current_process().name == "process 0"


class TestWatched(Forks):
    world_size = 2

    def test_watched_deadlock(self):
        dist.recv(torch.ones(1), 1 - self.rank)


class TestExitCodes(Forks):
    def setUp(self):
        super().setUp()
        self.special_return_code_checks = {self.test_exits_with_7.__wrapped__: 7}

    def test_exits_with_7(self):
        sys.exit(7)


class TestOwnChecks(Forks):
    def _check_return_codes(self, *arguments):
        assert [process.exitcode for process in self.processes] == [5]

    def test_own_checks(self):
        sys.exit(5)


class TestHandles(Forks):
    def setUp(self):
        super().setUp()
        assert self.processes[0].pid

    def test_handles(self):
        pass
