"""A part of the distributed_test.py in torch's wheel: a real suite, with a harness of its own."""

import pytest
from adopted_projects import ADOPT, add_pytorch

pytest.importorskip("expecttest", reason="PyTorch's harness imports it")

VARIABLES = {"BACKEND": "gloo", "WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": "lo"}
# As under its own harness.
OUTCOMES = {
    "test_DistributedDataParallelCPU": "passed",
    "test_all_gather_object_subgroup": "passed",
    "test_all_reduce_complex_unsupported_ops": "passed",
    "test_all_reduce_sum": "passed",
    "test_barrier_timeout_full_group": "passed",
    "test_batch_isend_irecv_gloo_tags": "passed",
    "test_destroy_group": "passed",
    "test_get_future": "passed",
    "test_monitored_barrier_gloo_rank_0_timeout": "passed",
    "test_send_recv_any_source": "passed",
    "test_send_recv_torch_profiler": "passed",
    "test_sparse_all_reduce_sum": "passed",
    # The class skips the first, and its workers the others.
    "test_all_to_all": "skipped",
    "test_all_reduce_group_sum": "skipped",
    "test_all_reduce_sum_cuda": "skipped",
}


def run_tests(project, names, *options):
    add_pytorch(project, "backend_tests")
    tests = [f"test_torch_backend_tests.py::TestBackend::{name}" for name in names]
    return project.run(*options, *tests, env=VARIABLES | {"CUDA_VISIBLE_DEVICES": ""})


def test_adopted(project):
    run = run_tests(project, OUTCOMES, *ADOPT)
    assert run.outcomes == OUTCOMES
    assert "start method fork," in run.output
    assert "tests adopted, 0 watched" in run.output


@pytest.mark.slow
@pytest.mark.exhaustive
def test_own_harness_agrees(project):
    names = ["test_all_reduce_sum", "test_all_reduce_group_sum"]
    assert run_tests(project, names).outcomes == {name: OUTCOMES[name] for name in names}
