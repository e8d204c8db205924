"""What the rules hold against a call, for each of torch's two NCCL backends."""

import itertools

import pytest
import torch

from pytest_distparallel.comms.describe import buffers_of
from pytest_distparallel.comms.layouts import is_packed, layouts
from pytest_distparallel.comms.operators import c10d_operators

PLAIN, WHOLE = torch.ones(2, 3, 4, 5), torch.ones(4, 3, 4, 5)
LAST, LAST_WHOLE = (x.contiguous(memory_format=torch.channels_last) for x in (PLAIN, WHOLE))
LAST_STACK = torch.ones(2, 2, 3, 4, 5).contiguous(memory_format=torch.channels_last_3d)
ROWS, TRANSPOSED, COLUMNS = torch.ones(3, 2), torch.ones(2, 3).T, torch.ones(3, 4)[:, :2]
EVEN = {"input_split_sizes": [], "output_split_sizes": []}


class Bitwise:
    def op(self):
        return torch.distributed.ReduceOp.BXOR.value


def describe(name, *data, is_rewritten, is_portable=True, **more):
    """`data` are the outputs and then the inputs, as in the operator's schema."""
    (operator,) = [each for each in c10d_operators() if each.name == name]
    names = (*operator.outputs, *operator.in_place, *operator.inputs)
    arguments = dict(zip(names, data, strict=True), **more)
    buffers = buffers_of(operator, arguments | {"root_rank": 0}, rank=0)
    return layouts(operator, arguments, buffers, is_portable, is_rewritten)


@pytest.mark.parametrize(
    ("name", "data", "more", "old", "new"),
    [
        ("allreduce_", [[LAST]], {}, None, None),
        ("allreduce_", [[TRANSPOSED]], {}, "strided", "strided"),
        ("allreduce_", [[ROWS.cfloat()]], {}, None, None),
        ("allreduce_", [[ROWS.int()]], {"reduce_op": Bitwise()}, "bitwise", "bitwise"),
        ("allreduce_coalesced_", [[TRANSPOSED, LAST]], {}, None, "strided"),
        ("allreduce_coalesced_", [[COLUMNS]], {}, "strided", "strided"),
        ("send", [[TRANSPOSED]], {}, None, "strided"),
        ("send", [[ROWS.short()]], {}, "dtype", "dtype"),
        ("allgather_", [[[COLUMNS] * 2], [ROWS]], {}, None, "strided"),
        ("allgather_", [[[COLUMNS, ROWS[:1]]], [ROWS]], {}, "strided", "strided"),
        ("allgather_", [[[LAST] * 2], [PLAIN]], {}, None, "formats"),
        ("allgather_", [[[LAST, PLAIN[:0]]], [LAST]], {}, None, None),
        ("_allgather_base_", [LAST_WHOLE, LAST], {}, None, None),
        ("_allgather_base_", [LAST_WHOLE, PLAIN], {}, "formats", "formats"),
        ("_allgather_base_", [LAST_STACK, LAST], {}, "formats", "formats"),
        ("allgather_into_tensor_coalesced_", [[LAST_WHOLE, WHOLE], [LAST, PLAIN]], {}, None, None),
        ("reduce_scatter_", [[LAST], [[LAST] * 2]], {}, "unwritten", None),
        ("reduce_scatter_", [[PLAIN], [[LAST] * 2]], {}, None, "formats"),
        ("_reduce_scatter_base_", [PLAIN, LAST_WHOLE], {}, "formats", "formats"),
        ("_reduce_scatter_base_", [PLAIN.cfloat(), WHOLE.cfloat()], {}, "dtype", "dtype"),
        ("scatter_", [[PLAIN], [[LAST] * 2]], {}, "formats", "formats"),
        ("alltoall_", [[PLAIN] * 2, [LAST] * 2], {}, "formats", "formats"),
        ("alltoall_base_", [LAST, LAST], EVEN, None, None),
        ("alltoall_base_", [PLAIN, LAST], EVEN, "formats", "formats"),
    ],
)
def test_the_flaw_in_a_call(name, data, more, old, new):
    flaws = [describe(name, *data, is_rewritten=each, **more)["flaw"] for each in (False, True)]
    assert [flaw and flaw.kind for flaw in flaws] == [old, new]


def test_a_gloo_group_beside_an_accelerator_keeps_its_freedoms():
    aside = {"is_rewritten": True, "is_portable": False}
    assert describe("allgather_", [[COLUMNS] * 2], [ROWS], **aside)["flaw"] is None
    assert describe("broadcast_", [ROWS.short()], **aside)["flaw"] is None
    assert describe("broadcast_", [COLUMNS], **aside)["flaw"].kind == "strided"


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_ranks_may_differ_in_the_format_of_a_list_only_if_it_is_copied(is_rewritten):
    one, other = (
        describe("allgather_", [[x] * 2], [x], is_rewritten=is_rewritten)["shapes"]
        for x in (PLAIN, LAST)
    )
    assert (one != other) == is_rewritten


def suggest_memory_format(x):
    """What the C++ method of that name gives, which shows in the format of an upsampled tensor."""
    is_last = torch.nn.functional.interpolate(x, size=(3, 3)).stride(1) == 1
    return torch.channels_last if is_last else torch.contiguous_format


def test_contiguous_means_what_it_does_to_torchs_backends():
    memory, found = torch.empty(200), set()
    for shape in itertools.product((1, 2), repeat=4):
        for strides in itertools.product((1, 2, 4, 8), repeat=4):
            x = memory.as_strided(shape, strides)
            wanted = x.is_contiguous(memory_format=suggest_memory_format(x))
            assert is_packed(x) == wanted, (shape, strides)
            found.add((wanted, x.is_contiguous(memory_format=torch.channels_last)))
    assert len(found) == 4
