"""Each class has ranks retired while a fixture of theirs has an error to raise."""

import time

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="class")
def leak(world):
    yield
    assert world.rank != 1, "leaked"


@pytest.fixture(scope="class")
def other_leak(world):
    yield
    raise OSError("also leaked")


def followed(cls):
    """Add a last test, so that the scope outlives the one that retires the ranks."""
    cls.test_next = lambda self, world: dist.barrier()
    return pytest.mark.world(cls)


@pytest.fixture(scope="class")
def meets_too():
    yield
    dist.barrier()


@followed
class TestRankThatWaits:
    @pytest.mark.xfail
    def test_it(self, world, leak):
        assert world.rank
        dist.barrier()


@followed
class TestRanksThatAllWait:
    @pytest.mark.xfail
    def test_it(self, world, leak):
        dist.recv(torch.ones(1), 1 - world.rank)


@followed
class TestRankThatIsSlow:
    @pytest.fixture(scope="class")
    @classmethod
    def buffers(cls):
        yield (found := [])
        assert not found, "leaked"

    @pytest.mark.xfail
    def test_it(self, world, buffers):
        assert world.rank
        time.sleep(2)
        buffers.append("late")


@followed
class TestIsolated:
    @pytest.mark.xfail
    @pytest.mark.world(isolate=True)
    def test_it(self, leak):
        raise ValueError


@followed
class TestOwnFixtureOfARankThatWaits:
    @pytest.fixture
    def own(self, world):
        yield
        assert world.rank != 1, "leaked"

    @pytest.mark.xfail(raises=KeyError)
    def test_it(self, world, own):
        {1: None}[world.rank]
        dist.barrier()


@followed
class TestOnlyItsPeersAreMissing:
    @pytest.fixture(scope="class")
    @classmethod
    def meets(cls):
        yield
        dist.all_reduce(torch.ones(99))

    @pytest.mark.xfail
    def test_it(self, world, meets, meets_too):
        assert world.rank
        dist.all_reduce(torch.ones(2))


@followed
class TestRankThatWaitsInItsTeardown:
    @pytest.fixture
    def own(self, world):
        yield
        assert world.rank != 1, "leaked"

    @pytest.fixture
    def meets(self):
        yield
        dist.barrier()

    @pytest.mark.xfail(raises=KeyError)
    def test_it(self, world, own, meets):
        {0: None}[world.rank]
        dist.recv(torch.ones(1), 1)


@followed
class TestFailureOnItsWayOut:
    def test_it(self, world):
        if world.rank == 0:
            pytest.xfail("only here")
        try:
            raise AssertionError("leaked")
        finally:
            dist.barrier()


class TestSeveralAtOnce:
    @pytest.fixture(scope="class")
    @classmethod
    def here(cls):
        yield
        raise OSError("in the pytest process")

    @pytest.mark.world(2)
    def test_two(self, leak):
        pass

    @pytest.mark.world(1)
    def test_one(self, other_leak):
        pass

    @pytest.mark.xfail(raises=KeyError)
    def test_it(self, here):
        pass
