"""A pytest plugin that breaks the example backend as real backends have been broken.

Each fault is planted for one test of the collective suite, and no other test runs.
"""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod

import pytest
import torch
import torch.distributed as dist

from pytest_distparallel.results.ids import stable_id

DIRECTORY = "suites/collectives/"
SUM = dist.ReduceOp.SUM


@dataclass(frozen=True)
class Planted:
    name: str
    methods: str
    # Called in place of the method, with the real one first.
    broken: Callable
    outcome: str
    says: str


FAULTS = {}


def plant(methods, test, outcome, says=""):
    def register(broken):
        assert DIRECTORY + test not in FAULTS
        FAULTS[DIRECTORY + test] = Planted(broken.__name__, methods, broken, outcome, says)
        return broken

    return register


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if stable_id(item) in FAULTS]
    for item in items:
        if FAULTS[stable_id(item)].outcome == "hung":
            # A deadlock inside a Python backend cannot be proved, so it lasts until the deadline.
            item.add_marker(pytest.mark.world(timeout=2), append=False)


@pytest.fixture(autouse=True)
def planted_fault(request, world, monkeypatch):
    from relay_backend import RelayGroup

    fault = FAULTS[stable_id(request.node)]
    for method in fault.methods.split():
        real = getattr(RelayGroup, method)
        monkeypatch.setattr(RelayGroup, method, partialmethod(call_broken, fault.broken, real))


def call_broken(group, broken, real, *arguments, **keywords):
    return broken(real, group, *arguments, *keywords.values())


def ignoring_strides(tensor):
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def never_arrives(group):
    group._wire.recv([torch.zeros(1)], (group.rank() + 1) % group.size(), 999).wait()


@plant("_combine", "test_reduce_ops.py::test_lengths_around_a_vector[AVG-reduce]", "wrong", "[]")
def average_divides_twice_at_some_lengths(real, group, parts, op):
    return real(group, parts, op) / (group.size() if parts[0].numel() % 8 else 1)


@plant("_combine", "test_reduce_ops.py::test_reduce[AVG-float32]", "unsupported", "no average")
@plant("_combine", "test_reduce_ops.py::test_reduce[BAND-int32]", "unsupported", "no bitwise op")
def only_sum(real, group, parts, op):
    if op != SUM:
        raise RuntimeError("unsupported: no average and no bitwise op")
    return real(group, parts, op)


@plant("_combine", "test_reduce_ops.py::test_reduce[AVG-bfloat16]", "wrong", "AVG bfloat16")
def average_is_a_plain_sum(real, group, parts, op):
    return real(group, parts, SUM)


@plant("_combine", "test_reduce_ops.py::test_average_whose_sum_would_overflow", "wrong", "inf")
def average_is_emulated_as_sum_then_divide(real, group, parts, op):
    return real(group, parts, SUM) / group.size()


@plant("_reduce_into", "test_async.py::test_an_average_can_be_used_at_once", "wrong", "AVG")
def the_division_lands_only_with_the_next_call(real, group, output, inputs, op):
    if hasattr(group, "undivided"):
        group.undivided /= group.size()
    group.undivided = output
    return real(group, output, inputs, SUM)


@plant("_exchange", "test_layouts.py::test_column_view[broadcast]", "wrong", "column")
@plant("_exchange", "test_layouts.py::test_column_view[scatter]", "wrong", "column")
@plant("_exchange", "test_layouts.py::test_column_view[reduce]", "wrong", "column")
@plant("_exchange", "test_layouts.py::test_column_view[gather]", "wrong", "column")
@plant("_exchange", "test_layouts.py::test_transposed[gather]", "wrong", "transposed")
def inputs_are_read_as_if_contiguous(real, group, outgoing, incoming):
    return real(group, [(peer, ignoring_strides(t)) for peer, t in outgoing], incoming)


@plant("send recv", "test_point_to_point.py::test_layout[column]", "wrong", "column")
def the_contiguity_check_is_unreachable(real, group, tensors, peer, tag):
    return real(group, [ignoring_strides(tensors[0])], peer, tag)


@plant("alltoall", "test_basics.py::test_collective[all_to_all]", "wrong", "nothing to wait for")
def the_async_flag_is_dropped(real, *arguments):
    real(*arguments)


@plant("_exchange", "test_basics.py::test_collective[all_to_all_single]", "wrong", "differ")
def waiting_does_not_wait(real, group, outgoing, incoming):
    return real(group, outgoing, [(peer, tensor.clone()) for peer, tensor in incoming])


@plant("_combine", "test_reduce_ops.py::test_sum[bool]", "wrong", "is False, not True")
def bools_are_added_as_integers_and_cut_to_one_bit(real, group, parts, op):
    return real(group, [part.int() for part in parts], op) % 2


@plant("gather", "test_basics.py::test_collective[gather]", "unsupported", "compatibility mode")
def gather_is_missing(real, *arguments):
    raise RuntimeError("gather is only supported in compatibility mode")


@plant("_exchange", "test_dtypes.py::test_moves[bool]", "wrong", "bool[1]")
def the_last_of_an_odd_number_of_bytes_is_lost(real, group, outgoing, incoming):
    def even(pairs):
        return [(peer, t[: len(t) // 2 * 2] if t.itemsize == 1 else t) for peer, t in pairs]

    return real(group, even(outgoing), even(incoming))


@plant("broadcast", "test_dtypes.py::test_moves[uint8]", "wrong", "memory outside the tensor")
def odd_lengths_are_padded_in_place(real, group, tensors, options):
    return real(group, [t.as_strided((len(t) + len(t) % 2,), (1,)) for t in tensors], options)


@plant("_exchange", "test_dtypes.py::test_moves[bfloat16]", "unsupported", "built without")
@plant("_exchange", "test_reduce_ops.py::test_reduce[MIN-int64]", "unsupported", "built without")
def a_dtype_is_missing(real, group, outgoing, incoming):
    incoming = list(incoming)
    outgoing = list(outgoing)
    if any(tensor.itemsize != 4 for _, tensor in incoming + outgoing):
        raise RuntimeError("this dtype is not supported: built without it")
    return real(group, outgoing, incoming)


@plant("_combine", "test_reduce_ops.py::test_sum[int64]", "wrong", "SUM int64")
def integers_are_added_as_doubles(real, group, parts, op):
    return real(group, [part.double() for part in parts], op)


@plant("_combine", "test_reduce_ops.py::test_sum[float64]", "wrong", "SUM float64")
def doubles_are_added_as_floats(real, group, parts, op):
    return real(group, [part.float() for part in parts], op)


@plant("_combine", "test_reduce_ops.py::test_sum_near_the_range_limits[bfloat16]", "wrong", "SUM")
def bfloat16_is_added_in_a_type_of_less_range(real, group, parts, op):
    return real(group, [part.half() for part in parts], op)


@plant("barrier", "test_groups.py::test_barrier_in_subgroups", "hung")
def a_subgroups_barrier_takes_group_ranks_for_global_ones(real, group, *arguments):
    if group.rank() != int(os.environ["RANK"]):
        never_arrives(group)
    return real(group, *arguments)


@plant("send", "test_point_to_point.py::test_transfer[send_recv]", "hung")
def a_lone_send_waits_for_an_answer(real, group, *arguments):
    never_arrives(group)


@plant("send", "test_point_to_point.py::test_transfer[batch_isend_irecv]", "failed", "required")
def batches_are_missing(real, *arguments):
    raise NotImplementedError("no batched sends")


# The rest check the suite's own verdicts.


@plant("_combine", "test_reduce_ops.py::test_reduce[MAX-float32]", "wrong", "MAX float32[3] async")
def refusals_come_before_a_wrong_value(real, group, parts, op):
    if op != SUM and parts[0].numel() > 6:
        raise NotImplementedError("too long")
    return real(group, parts, SUM)


@plant("_combine", "test_reduce_ops.py::test_reduce[MAX-int32]", "failed", "out of memory")
def an_error_is_not_a_refusal(real, group, parts, op):
    if op != SUM:
        raise RuntimeError("out of memory")
    return real(group, parts, op)


@plant("allgather", "test_basics.py::test_collective[all_gather]", "failed", "required")
def a_required_collective_is_missing(real, *arguments):
    raise NotImplementedError


@plant("_exchange", "test_basics.py::test_collective[scatter]", "wrong", "input: ")
def inputs_are_used_as_scratch_space(real, group, outgoing, incoming):
    outgoing = list(outgoing)
    done = real(group, outgoing, incoming)
    for _, tensor in outgoing:
        tensor.zero_()
    return done


@plant("broadcast", "test_basics.py::test_collective[broadcast]", "crashed", "SIGKILL")
def large_messages_kill_a_rank(real, group, tensors, options):
    if tensors[0].numel() > 2**16 and group.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(group, tensors, options)
