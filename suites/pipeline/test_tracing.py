"""Stages that torch cuts by tracing the model compute what the whole model does."""

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import SplitPoint, build_stage, pipe_split

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, token_loss
from pytest_distparallel.suites.gpt.model import GPT, randomize
from pytest_distparallel.suites.pipeline.driver import (
    ROWS_PER_MICROBATCH,
    Pipeline,
    model_and_batch,
)
from pytest_distparallel.suites.pipeline.schedules import GPIPE, ONE_F_ONE_B


def trace(model, batch, stages, **keywords):
    cuts = {f"blocks.{index}": SplitPoint.BEGINNING for index in range(1, stages)}
    examples = {name: value[:ROWS_PER_MICROBATCH] for name, value in keywords.items()}
    return pipelining.pipeline(model, (batch.tokens[:ROWS_PER_MICROBATCH],), examples, cuts)


def test_traced_stages_match(world):
    model, batch = model_and_batch(world, ONE_F_ONE_B)
    reference = Reference(model, batch, loss_fn)

    pipe = trace(model, batch, world.size)
    pipeline = Pipeline(ONE_F_ONE_B, [pipe.build_stage(world.rank, world.device)])

    reference.assert_matches(pipeline.modules, pipeline.step(batch))
    assert pipe.num_stages == world.size


class ShiftedGPT(GPT):
    def forward(self, tokens, *, shift):
        x = self.embed(tokens) + shift
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def test_traced_stages_take_a_keyword_input(world):
    plain, batch = model_and_batch(world, GPIPE)
    model = ShiftedGPT(plain.config).to(world.device)
    randomize(model)
    shift = torch.randn(len(batch.tokens), 1, model.config.width).to(world.device)

    def shifted_loss(model, inputs):
        batch, shift = inputs
        return token_loss(model(batch.tokens, shift=shift), batch.targets, batch.count)

    reference = Reference(model, (batch, shift), shifted_loss)

    pipe = trace(model, batch, world.size, shift=shift)
    stage = build_stage(pipe.get_stage_module(world.rank), world.rank, pipe.info(), world.device)
    pipeline = Pipeline(GPIPE, [stage])
    loss = pipeline.step(batch, shift=shift) if stage.is_first else pipeline.step(batch)

    reference.assert_matches(pipeline.modules, loss)


@pytest.mark.world(1)
def test_cutting_in_two_loses_no_layer(world):
    model, batch = model_and_batch(world, GPIPE, layers=3)
    tokens = batch.tokens[:ROWS_PER_MICROBATCH]
    reference = Reference(model, tokens, lambda model, tokens: model(tokens))

    pipe = pipelining.pipeline(model, (tokens,), split_spec={"blocks.1": SplitPoint.END})

    stages = [pipe.get_stage_module(index) for index in range(pipe.num_stages)]
    assert [list(dict(stage.blocks.named_children())) for stage in stages] == [["0", "1"], ["2"]]
    reference.assert_outputs_match(stages, pipe(tokens)[0])


class ThreeLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        early = self.first(x).tanh()
        pipe_split()
        x = self.second(early).tanh()
        pipe_split()
        return self.finish(self.third(x), early)


class SkipConnection(ThreeLayers):
    def finish(self, x, early):
        return x + early


class ReusedLayer(ThreeLayers):
    def finish(self, x, early):
        return self.first(x)


class ReusedWeight(ThreeLayers):
    def finish(self, x, early):
        return x @ self.first.weight


class AliasedWeight(SkipConnection):
    def __init__(self):
        super().__init__()
        self.third.weight = self.first.weight


@pytest.mark.world(1)
@pytest.mark.parametrize("model_class", [SkipConnection, ReusedLayer, ReusedWeight, AliasedWeight])
def test_split_keeps_the_output_and_the_names(world, model_class):
    model, x = model_class().to(world.device), torch.randn(3, 5).to(world.device)
    expected, names = model(x), set(model.state_dict())

    pipe = pipelining.pipeline(model, (x,))

    assert pipe.num_stages == 3
    torch.testing.assert_close(pipe(x)[0], expected)
    assert {name for i in range(3) for name in pipe.get_stage_module(i).state_dict()} == names
