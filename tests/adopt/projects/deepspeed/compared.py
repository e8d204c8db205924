"""Run under both harnesses."""

import os

import harness
import pytest
import torch.distributed as dist
from harness import DistributedFixture, DistributedTest


def note(name):
    with open(f"{name}.events", "a") as events:
        print(os.environ.get("WORLD_SIZE", "parent"), file=events)


@pytest.fixture
def token():
    note("token")
    return os.urandom(8).hex()


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class TestBasics(DistributedTest):
    def test_fixtures_are_the_parents(self, token, tmp_path, keyword="default"):
        assert gathered((token, tmp_path, keyword)) == [(token, tmp_path, "default")] * 2
        assert harness.deepspeed.is_initialised
        assert os.environ["LOCAL_SIZE"] == "2"

    @pytest.mark.world_size([1, 3])
    def test_each_size(self):
        note("sizes")

    @pytest.mark.world_size([1, 2])
    def test_fails_at_the_second_size(self):
        assert dist.get_rank() == 0

    @pytest.mark.parametrize("world_size", [1, 3])
    def test_size_parameter(self, world_size):
        assert dist.get_world_size() == world_size

    @pytest.mark.world_size(harness.DEVICES + 1)
    def test_too_few_devices(self):
        pass

    def test_skips(self):
        pytest.skip("no widget here")

    @pytest.mark.xfail(raises=AssertionError, strict=True)
    def test_xfails(self):
        raise AssertionError


class TestBare(DistributedTest):
    init_distributed = False
    set_dist_env = False

    def test_nothing_is_set_up(self):
        assert not dist.is_initialized()
        assert "LOCAL_RANK" not in os.environ


class checkpoint(DistributedFixture):
    world_size = 3

    def run(self, class_tmpdir):
        (class_tmpdir / f"shard{dist.get_rank()}").write_text(os.environ["WORLD_SIZE"])


class broken(DistributedFixture):
    def run(self):
        assert dist.get_rank() == 0, "cannot save"


class TestFixtures(DistributedTest):
    world_size = 1

    def test_loads_what_a_larger_world_saved(self, checkpoint, class_tmpdir):
        assert [path.read_text() for path in class_tmpdir.glob("shard*")] == ["3"] * 3
        assert dist.get_world_size() == 1

    def test_broken_fixture(self, broken):
        pass
