"""Tags count on a port's backend only if its device says so."""

import pytest

# gloo under another name, so that nothing but the device can tell the plugin about its tags.
CONFTEST = """
    import torch.distributed as dist
    from pytest_distparallel import Device

    dist.Backend.register_backend("accl", dist.ProcessGroupGloo, devices=["cpu"])

    def pytest_distparallel_device():
        return Device("acme", backend="accl", torch_type="cpu", honours_tags={honours_tags})
"""
TESTS = """
    import pytest, torch, torch.distributed as dist

    @pytest.mark.world(2, timeout={timeout})
    def test_tags_differ(world):
        transfer = dist.recv if world.rank else dist.send
        transfer(torch.ones(1), 1 - world.rank, tag=world.rank)
"""


@pytest.mark.parametrize(("honours_tags", "timeout"), [(True, 120), (False, 3)])
def test_tags_that_differ_are_a_deadlock(project, honours_tags, timeout):
    project.write(
        conftest=CONFTEST.format(honours_tags=honours_tags), test_it=TESTS.format(timeout=timeout)
    )
    case = project.run("--dist-stall=0.1").cases["test_tags_differ"]
    assert case.outcome == "failed"
    assert case.text.startswith("deadlock" if honours_tags else "timeout")
