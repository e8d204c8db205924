"""No operator of c10d goes unseen, whether or not the plugin has heard of it."""

import pytest
import torch
from inner_run import Project
from needs import needs_sim

from pytest_distparallel.comms.describe import buffers_of
from pytest_distparallel.comms.operators import Operator, describe
from pytest_distparallel.wording import DEADLOCK

GROUP = "__torch__.torch.classes.c10d.ProcessGroup pg"
WORK = "__torch__.torch.classes.c10d.Work"


def described(name, arguments, returns=WORK):
    return describe(name, torch._C.parse_schema(f"c10d::{name}({arguments}) -> {returns}"))


def test_a_collective_is_known_by_its_schema():
    found = described("_scan_", f"Tensor[] outputs, Tensor input, {GROUP}, bool async_op")
    assert found == Operator("_scan_", "scan", "pg", ["input"], ["outputs"], [], None)


def test_an_overload_is_of_its_operators_kind():
    found = described("allreduce_.tuned", f"Tensor[] tensors, {GROUP}, bool async_op")
    assert (found.kind, found.agreed) == ("all_reduce", "tensors")


@pytest.mark.parametrize(
    ("name", "arguments", "returns"),
    [
        ("put", f"Tensor data, {GROUP}, int dst, bool async_op", WORK),
        ("put", f"Tensor data, {GROUP}, int dst_rank, bool async_op", WORK),
        ("signal", f"Tensor data, {GROUP}", "()"),
        ("by_name", "Tensor data, str group_name", "Tensor"),
        ("no_data", f"{GROUP}, bool async_op", WORK),
        ("send", f"Tensor[] tensors, {GROUP}, int destination, int tag", WORK),
    ],
)
def test_what_cannot_be_paired_has_no_kind(name, arguments, returns):
    assert described(name, arguments, returns) == Operator(name, None)


def test_an_operator_with_no_group_is_left_alone():
    assert described("check", "Tensor tensor", "()") is None


@pytest.mark.parametrize(("is_root", "is_filled"), [(True, False), (False, True)])
def test_a_root_may_read_what_an_unknown_collective_has_in_place(is_root, is_filled):
    found = described("spread_", f"Tensor data, {GROUP}, int root_rank, bool async_op")
    buffers = buffers_of(found, {"data": torch.ones(1), "root_rank": 0}, rank=int(not is_root))
    assert (len(buffers.inputs), len(buffers.outputs)) == (1, is_filled)


@pytest.fixture(scope="module", params=[pytest.param("sim", marks=needs_sim), "cpu"])
def run(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.copy("new_operators")
    options = "--dist-world-size=2", "--dist-checks=all", "--dist-timeout=60"
    return project.run(f"--dist-device={request.param}", *options)


def test_an_unknown_collective_is_tracked(run):
    assert run.outcomes["test_novel_collective"] == "passed"
    text = run.cases["test_novel_collective_on_one_rank"].text
    assert DEADLOCK in text
    assert "novel_sum #1 of the default group" in text
    assert "c10d::novel_sum_" not in run.output


def test_a_test_is_told_of_an_operator_that_cannot_be_tracked(run):
    assert run.outcomes["test_novel_transfer"] == "passed"
    assert "test_new_operators.py::test_novel_transfer\n" in run.output
    assert "does not know the operator c10d::novel_send, so this test's" in run.output


@pytest.mark.skipif(torch.__version__ < "2.14", reason="gather_single came with torch 2.14")
@pytest.mark.parametrize("run", [pytest.param("sim", marks=needs_sim)], indirect=True)
def test_gather_single(run):
    """gloo has no such call."""
    assert run.outcomes["test_gather_single"] == "passed"
    assert DEADLOCK in run.cases["test_gather_single_on_the_root_alone"].text
    assert "a result was read before its wait()" in run.cases["test_gather_single_read_early"].text


@pytest.mark.skipif(torch.__version__ < "2.15", reason="wait_tensors came with torch 2.15")
def test_wait_tensors(run):
    assert run.outcomes["test_wait_tensors"] == "passed"
    assert DEADLOCK in run.cases["test_wait_tensors_on_one_rank"].text


def test_a_test_is_told_of_an_operator_that_it_has_just_defined(run):
    assert run.outcomes["test_late_definition"] == "passed"
    assert "does not know the operator c10d::late_sum_, so this test's" in run.output


def test_a_functional_batch_is_one_batch(run):
    has_it = hasattr(torch.ops._c10d_functional, "batch_p2p_ops")
    assert run.outcomes["test_functional_batch"] == ("passed" if has_it else "skipped")


@pytest.mark.parametrize("run", [pytest.param("sim", marks=needs_sim)], indirect=True)
def test_a_batch_inside_another_groups_batch_has_only_its_own_calls(run):
    """gloo has no batches."""
    assert "a result was read before its wait()" in run.cases["test_nested_batches"].text
