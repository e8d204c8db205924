"""Inputs are cut into microbatches, and outputs joined, without losing or moving a value."""

import pytest
import torch
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.pipelining.microbatch import (
    TensorChunkSpec,
    merge_chunks,
    split_args_kwargs_into_chunks,
)
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.testing import assert_close

pytestmark = pytest.mark.world(1)


def numbered(world, *shape):
    return torch.arange(torch.Size(shape).numel(), device=world.device).float().view(shape)


@pytest.mark.parametrize(
    ("rows", "sizes"), [(6, [2, 2, 2]), (7, [3, 2, 2])], ids=["even", "uneven"]
)
def test_split_and_merge_are_inverses(world, rows, sizes):
    x, y, z = numbered(world, rows, 4), -numbered(world, rows), numbered(world, rows, 2, 3)

    args, kwargs = split_args_kwargs_into_chunks((x, y), {"z": z}, 3)

    assert [len(chunk) for chunk, _ in args] == [len(chunk["z"]) for chunk in kwargs] == sizes
    assert_close(merge_chunks(args, None), (x, y), rtol=0, atol=0)
    assert_close(merge_chunks(kwargs, None), {"z": z}, rtol=0, atol=0)


def test_chunk_specs_choose_the_dimensions(world):
    class Mixer(torch.nn.Module):
        def forward(self, columns, *, rows):
            seen.append((columns.shape, rows.shape))
            return columns * rows.T

    columns, rows, seen = numbered(world, 5, 6), numbered(world, 6, 5), []
    schedule = ScheduleGPipe(
        PipelineStage(Mixer(), 0, 1, world.device),
        3,
        args_chunk_spec=TensorChunkSpec.from_tuple((1,)),
        kwargs_chunk_spec=TensorChunkSpec.from_dict({"rows": 0}),
        output_merge_spec=TensorChunkSpec(1),
    )

    assert_close(schedule.step(columns, rows=rows), columns * rows.T, rtol=0, atol=0)
    assert seen[-3:] == [((5, 2), (2, 5))] * 3


def test_block_mask_is_split_with_the_batch(world):
    length, device = 16, world.device
    visible = torch.tensor([3, 16, 9, 6], device=device)

    def padding(row, head, query, key):
        return key < visible[row]

    mask = create_block_mask(padding, 4, 1, length, length, device, BLOCK_SIZE=4)

    args, _ = split_args_kwargs_into_chunks((numbered(world, 4, length), mask), {}, 2)

    parts = [part for _, part in args]
    assert_close(torch.cat([part.to_dense() for part in parts]), mask.to_dense())
    assert_close(
        torch.cat([create_mask(part.mask_mod, 2, 1, length, length, device) for part in parts]),
        create_mask(padding, 4, 1, length, length, device),
    )
