"""Run only under --dist-adopt."""

import os
import time

import harness
import library  # noqa: F401
import pytest
import torch
import torch.distributed as dist
from harness import DistributedFixture, DistributedTest

FLAVOUR = os.environ.get("ADOPTED_FLAVOUR")
seen = []


class TestIsolated(DistributedTest):
    @pytest.mark.parametrize("turn", [1, 2])
    def test_new_ranks(self, turn):
        assert "OWN_HARNESS" not in os.environ
        assert not seen
        seen.append(turn)
        with open("ports.events", "a") as file:
            print(os.environ["MASTER_PORT"], file=file)

    def test_ranks_draw_different_numbers(self):
        drawn = [torch.zeros(1), torch.zeros(1)]
        dist.all_gather(drawn, torch.rand(1))
        assert drawn[0] != drawn[1]


class TestReused(DistributedTest):
    reuse_dist_env = True

    @pytest.mark.parametrize("turn", [0, 1])
    def test_same_ranks(self, turn):
        assert len(seen) == turn
        seen.append(turn)
        dist.barrier()


class TestTrouble(DistributedTest):
    def test_deadlocks(self):
        dist.recv(torch.zeros(1), src=1 - dist.get_rank())

    @pytest.mark.xfail(raises=KeyError)
    def test_raises_something_else(self):
        raise ValueError

    def test_xfails_itself(self):
        pytest.xfail("known trouble")


class TestNoSize(DistributedTest):
    world_size = ()

    def test_has_no_size(self):
        raise AssertionError


class TestSlow(DistributedTest):
    exec_timeout = 0.5

    def test_overruns(self):
        time.sleep(600)


class TestNeedsDevice(DistributedTest):
    @pytest.fixture
    def no_device(self, monkeypatch):
        absent = harness.SimpleNamespace(is_available=bool)
        monkeypatch.setattr(harness, "get_accelerator", lambda: absent)

    def test_without_a_device(self, no_device):
        pass


class TestOwnLauncher(DistributedTest):
    def _dist_run(self, *arguments):
        os.environ["CUSTOMISED"] = "1"
        super()._dist_run(*arguments)

    def test_own_launcher(self):
        assert os.environ["CUSTOMISED"]


class TestVariables(DistributedTest):
    @pytest.fixture
    def variable(self, request, monkeypatch):
        monkeypatch.setenv(request.param, "spicy")
        return request.param

    @pytest.mark.parametrize(
        "variable", ["ADOPTED_FLAVOUR", "ADOPTED_OTHER", "ADOPTED_OF_A_LIBRARY"], indirect=True
    )
    def test_variable(self, variable):
        assert os.environ[variable] == "spicy"
        assert ("OWN_HARNESS" in os.environ) == (variable == "ADOPTED_OF_A_LIBRARY")
        assert (FLAVOUR == "spicy") == (variable == "ADOPTED_FLAVOUR")


class TestPlugins(DistributedTest):
    @pytest.mark.timeout(0.25)
    def test_timeout_marker(self):
        time.sleep(600)

    def test_known_to_crash(self):
        os._exit(1)


class marks(DistributedFixture):
    def run(self, tmp_path):
        assert "OWN_HARNESS" not in os.environ
        (tmp_path / str(dist.get_rank())).touch()


def test_plain_test_with_distributed_fixture(marks, tmp_path):
    assert not dist.is_initialized()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
