"""A GPT and a BERT follow the unsharded run, step for step, under every DP x TP x PP layout."""

import math

import pytest
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn
from pytest_distparallel.suites.hybrid.data_parallel import ddp, fsdp2
from pytest_distparallel.suites.hybrid.layout import REST, Layout, all_layouts
from pytest_distparallel.suites.hybrid.tasks import BERT_TASK, GPT_TASK, assert_run_matches
from pytest_distparallel.suites.hybrid.training import Recipe, Trainer
from pytest_distparallel.suites.pipeline.schedules import INTERLEAVED

STEPS = 3
LAYOUTS = [
    Layout(dp=REST),
    Layout(tp=REST),
    Layout(pp=REST),
    Layout(dp=REST, tp=2),
    Layout(dp=REST, pp=2),
    Layout(dp=REST, tp=2, pp=2),
]
# Any two of the three choices meet in all four of their combinations.
VARIANTS = [
    pytest.param(GPT_TASK, ddp, False, id="ddp-gpt"),
    pytest.param(GPT_TASK, fsdp2, True, id="fsdp2-gpt-offloaded"),
    pytest.param(BERT_TASK, ddp, True, id="ddp-bert-offloaded"),
    pytest.param(BERT_TASK, fsdp2, False, id="fsdp2-bert"),
]


def check_training(world, layout, task, wrap, offload):
    recipe = Recipe(
        layout, wrap, task.optimizer, offload=offload, sequence_parallel=task.sequence_parallel
    )
    rows = layout.dp * max(2, layout.pp) * recipe.microbatch_rows
    model = task.make_model(world.device, layout.tp, layout.pp)
    first, *later = batches = task.batches(model, rows, STEPS)
    reference = Reference(model, first, loss_fn)

    trainer = Trainer(world, model, recipe, rows)
    loss = trainer.backward(first)
    reference.assert_matches(trainer.stages, loss, replicated=layout.dp > 1)
    trainer.update()
    for batch in later:
        trainer.step(batch)

    assert_run_matches(reference, trainer, batches)
    assert_layout_in_use(world, layout, trainer, model)
    assert (trainer.offload.restored > 0) == offload


def assert_layout_in_use(world, layout, trainer, model):
    """From what the ranks hold and compute, since a run on one device would match as well."""
    [stage], [piped] = trainer.stages, trainer.pipeline.stages
    assert (piped.num_stages, piped.group_size) == (layout.pp, layout.pp)
    assert len(stage.blocks) == model.config.layers // layout.pp

    weight = next(iter(stage.blocks.values())).mlp.up.weight
    held = len(weight.to_local() if isinstance(weight, DTensor) else weight)
    ways = layout.tp * (layout.dp if trainer.recipe.wrap is fsdp2 else 1)
    assert held <= math.ceil(model.config.hidden / ways)

    if stage.is_last:
        assert len(trainer.pipeline.output) == max(2, layout.pp) * trainer.recipe.microbatch_rows
    # Each replica has rows of its own, so no two have the same logits.
    total = trainer.pipeline.output.sum().item() if stage.is_last else None
    totals = [None] * world.size
    dist.all_gather_object(totals, total)
    assert len(set(totals) - {None}) == layout.dp


@pytest.mark.parametrize(("task", "wrap", "offload"), VARIANTS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_training_matches(world, layout, task, wrap, offload):
    check_training(world, layout.on(world), task, wrap, offload)


@pytest.mark.parametrize(("task", "wrap", "offload"), VARIANTS)
def test_training_matches_under_every_other_layout(world, task, wrap, offload):
    named = {layout.filling(world.size) for layout in LAYOUTS}
    others = [layout for layout in all_layouts(world.size) if layout not in named]
    if not others:
        pytest.skip(f"test_training_matches has every layout of {world.size} ranks")
    for layout in others:
        print(f"training under {layout}")
        check_training(world, layout, task, wrap, offload)


def test_bert_learns_on_interleaved_stages(world):
    layout = Layout(dp=REST, pp=2).filling(world.size) or Layout(pp=world.size)
    recipe = Recipe(layout, ddp, BERT_TASK.optimizer, INTERLEAVED, microbatch_rows=8)
    rows = world.size * recipe.microbatch_rows
    model = BERT_TASK.make_model(world.device, 1, INTERLEAVED.stage_count(layout.pp))
    batches = BERT_TASK.batches(model, rows, steps=10)
    reference = Reference(model, batches[0], loss_fn)

    trainer = Trainer(world, model, recipe, rows)
    for batch in batches:
        trainer.step(batch)

    assert_run_matches(reference, trainer, batches)
    if trainer.losses:
        assert sum(trainer.losses[-3:]) / 3 < math.log(model.config.vocabulary) < trainer.losses[0]
