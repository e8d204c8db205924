"""Keyword inputs reach every stage, cut into microbatches along with the batch."""

import pytest
import torch

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, token_loss
from pytest_distparallel.suites.gpt.staging import Stage, make_stage
from pytest_distparallel.suites.pipeline.driver import Pipeline, cut, model_and_batch
from pytest_distparallel.suites.pipeline.schedules import ONE_F_ONE_B, ZERO_BUBBLE


class Steered(Stage):
    """Adds a vector for each row, times `strength`, before every layer."""

    def forward(self, x, *, steering, strength=1.0):
        x = self.embed(x) if self.is_first else x
        for block in self.blocks.values():
            x = block(x + strength * steering)
        return self.head(self.norm(x)) if self.is_last else x


class Indifferent(torch.nn.Module):
    def __init__(self, model, index, count):
        super().__init__()
        self.module = make_stage(model, index, count)

    def forward(self, x, *, unused):
        return self.module(x)


@pytest.mark.parametrize("schedule", [ONE_F_ONE_B, ZERO_BUBBLE], ids=str)
def test_tensor_and_number_keywords_reach_every_stage(world, schedule):
    model, batch = model_and_batch(world, schedule)
    layers = model.config.layers
    steering = torch.randn(len(batch.tokens), 1, model.config.width).to(world.device)

    def steered_loss(model, inputs):
        batch, steering = inputs
        logits = model(batch.tokens, steering=steering, strength=0.5)
        return token_loss(logits, batch.targets, batch.count)

    def make_steered(model, index, count):
        return Steered(model, range(index * layers // count, (index + 1) * layers // count))

    reference = Reference(Steered(model, range(layers)), (batch, steering), steered_loss)

    pipeline = Pipeline(schedule, cut(world, model, schedule, make_steered))
    loss = pipeline.step(batch, steering=steering, strength=0.5)

    reference.assert_matches(pipeline.modules, loss)


def test_unused_keyword_leaves_split_backward_intact(world):
    model, batch = model_and_batch(world, ZERO_BUBBLE)
    reference = Reference(model, batch, loss_fn)

    pipeline = Pipeline(ZERO_BUBBLE, cut(world, model, ZERO_BUBBLE, Indifferent))
    loss = pipeline.step(batch, unused=torch.ones(len(batch.tokens), 3, device=world.device))

    reference.assert_matches(pipeline.modules, loss)
