"""Workers that end by exiting, after their test or before its end."""

import atexit
import os
import sys
import threading
import time

from bases import PerClass, PerTest
from torch.testing._internal.common_distributed import TEST_SKIPS


class TestEntryExits(PerTest):
    @classmethod
    def _run(cls, rank, name, *arguments, **keywords):
        if name == "test_exit_in_place_of_the_test" and rank == 1:
            sys.exit(0)
        super()._run(rank, name, *arguments, **keywords)
        sys.exit(4 if name == "test_bad_status_after_the_test" else None)

    def test_exit_after_the_test(self):
        pass

    def test_bad_status_after_the_test(self):
        pass

    def test_exit_in_place_of_the_test(self):
        pass

    def test_exit_inside_the_test(self):
        if self.rank == 1:
            sys.exit(0)

    def test_sudden_exit_inside_the_test(self):
        if self.rank == 1:
            os._exit(0)

    def test_sudden_exit_with_a_skip_code(self):
        os._exit(TEST_SKIPS["odd_worldsize"].exit_code)


class TestOwnRunTest(PerTest):
    def run_test(self, name, pipe):
        try:
            getattr(self, name)()
            os._exit(0)
        except BaseException:
            os._exit(1)

    def test_sudden_exit_waits_for_nothing(self):
        threading.Thread(target=time.sleep, args=(600,)).start()
        atexit.register(time.sleep, 600)

    def test_childs_exit_is_its_own(self):
        code = TEST_SKIPS["generic"].exit_code
        if not (child := os.fork()):
            os._exit(code)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == code


class TestAlwaysExits(PerTest):
    def run_test(self, name, pipe):
        try:
            getattr(self, name)()
        finally:
            (os._exit if "sudden" in name else sys.exit)(0)

    def test_exit_hides_no_failure(self):
        assert self.rank == 0, "the real trouble"

    def test_sudden_exit_hides_no_failure(self):
        assert self.rank == 0, "the real trouble"


class TestWorkerMustStay(PerClass):
    @classmethod
    def _run_test_given_id(cls, *arguments, **keywords):
        super()._run_test_given_id(*arguments, **keywords)
        sys.exit(0)

    def test_exit_of_a_classes_worker(self):
        """Its own harness fails this too."""
