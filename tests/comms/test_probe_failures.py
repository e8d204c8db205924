"""A rank whose probes fail is replaced, and the run says why."""

import pytest

CONFTEST = """
    import threading
    from pytest_distparallel import Device

    probes = []

    def pytest_distparallel_device():
        return Device("toy", backend="gloo", torch_type="cpu", asynchronous=True)

    def pytest_distparallel_blocked_threads():
        # As a hook that logs would ask.
        probes.append(threading.current_thread())
        if len(probes) == 1:
            raise SystemExit("the hook is broken")
"""
TESTS = """
    import gc, os, pathlib, threading, time, pytest, torch, torch.distributed as dist
    from conftest import probes
    from pytest_distparallel.comms.probe import Responder

    def wait_for(condition):
        while not condition():
            time.sleep(0.01)

    def the(kind):
        return next(found for found in gc.get_objects() if type(found) is kind)

    @pytest.fixture(autouse=True)
    def has_new_ranks(world):
        pathlib.Path(f"pid-{os.getpid()}").touch(exist_ok=False)

    def test_later_probes_are_answered(world):
        dist.all_reduce(torch.ones(1))
        wait_for(lambda: len(probes) > 2 and threading.active_count() == 1)

    def test_closes_the_channel(world):
        responder = the(Responder)
        os.dup2(os.open(os.devnull, os.O_RDONLY), responder._probes.fileno())
        wait_for(lambda: responder.failure)

    def test_deadlock(world):
        dist.recv(torch.ones(1), 1 - world.rank)
"""


@pytest.fixture(scope="module")
def run(module_project):
    module_project.write(conftest=CONFTEST, test_probes=TESTS)
    return module_project.run("--dist-world-size=2", "--dist-stall=0.1", "--dist-timeout=60", "-rP")


def test_a_probe_that_raises_stops_no_later_one(run):
    assert run.outcomes["test_later_probes_are_answered"] == "passed"
    assert "a probe raised SystemExit('the hook is broken')" in run.output
    assert run.cases["test_deadlock"].text.startswith("deadlock: no rank can proceed")


def test_the_death_of_the_thread_is_named(run):
    assert run.outcomes["test_closes_the_channel"] == "passed"
    assert "the thread that answers probes died of OSError" in run.output
