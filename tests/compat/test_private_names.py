"""Fails when a private name of torch or pytest moves.

Names whose loss would raise are exercised by every run with ranks. These are the ones that
the plugin looks up leniently, where a move would silently switch a feature off.
"""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor

from pytest_distparallel import devices
from pytest_distparallel.comms import operators, waits
from pytest_distparallel.compat import private_pytest, private_torch
from pytest_distparallel.rank import global_state, reset


def test_every_c10d_operator_is_tracked():
    found = {operator.name: operator.kind for operator in operators.c10d_operators()}
    expected = {name: kind for name, (kind, _) in operators.OPERATORS.items()}
    if torch.__version__ < "2.14":
        del expected["gather_into_tensor_"]
    assert found == expected
    came_later = ["wait_tensors"] * (torch.__version__ >= "2.15")
    assert operators.tensor_waits() == ["wait_tensor", *came_later]


def test_the_methods_that_return_a_work_are_found():
    found = set(waits.group_calls())
    assert {"allreduce", "_allgather_base", "alltoall_base", "send", "recv_anysource"} <= found
    assert ("gather_single" in found) == (torch.__version__ >= "2.14")
    assert not found & {"rank", "monitored_barrier", "split_group", "_register_on_completion_hook"}


def test_every_dtensor_cache_is_found():
    assert len(list(private_torch.sharding_caches())) == (2 if torch.__version__ < "2.10" else 4)
    # An older torch mixes masks up, so there its caches are always cleared.
    assert reset.EmbeddingMasks().any_left_over() == (torch.__version__ < "2.11")


def test_every_backend_flag_is_found():
    names = {switch.name for switch in global_state.all_switches(torch.device("cpu"))}
    missing = {flag for flag in devices.BACKEND_FLAGS if f"torch.backends.{flag}" not in names}
    came_in_2_9 = {flag for flag in devices.BACKEND_FLAGS if flag.endswith("fp32_precision")}
    assert missing == (came_in_2_9 if torch.__version__ < "2.9" else set())


def test_names_that_are_looked_up_by_string():
    assert hasattr(torch.autograd.graph, private_torch.BACKWARD_FUNCTION)
    assert all(hasattr(module, "_is_in_bad_fork") for module in (torch.cuda, torch.xpu))
    assert hasattr(torch.distributed.tensor._random, "_rng_tracker")
    assert hasattr(dist.ProcessGroup, "split_group") == (torch.__version__ >= "2.9")


@pytest.mark.world(1)
def test_a_groups_timeout_is_readable(world):
    assert private_torch.group_timeout(dist.group.WORLD, world.device.type) == 24 * 3600


@pytest.mark.world(1)
def test_a_work_keeps_its_address_from_one_python_object_to_the_next(world):
    x = torch.ones(1, device=world.device)
    boxed = [dist.all_reduce(x.clone(), async_op=True).boxed() for _ in range(2)]
    # No two of the Python objects are alive together, so they may well have one id.
    first, second, again = (private_torch.address_of(dist.Work.unbox(boxed[i])) for i in (0, 1, 0))
    assert first == again != second


@pytest.mark.world(1)
def test_the_default_device_is_readable(world):
    assert private_torch.default_device() is None
    torch.set_default_device("meta")
    assert private_torch.default_device() == torch.device("meta")


@pytest.mark.world(1)
def test_compilation_is_noticed(world):
    assert not private_torch.has_compiled()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert private_torch.has_compiled()


def test_pytests_fixture_and_temporary_folder_records(request, tmp_path_factory):
    assert private_pytest.temp_path_factory(request.config) is tmp_path_factory
    assert private_pytest.request_of(request.node) is request
    assert private_pytest.fixture_definitions(request.node, "tmp_path_factory")
