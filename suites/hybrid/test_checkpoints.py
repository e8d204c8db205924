"""A distributed checkpoint saved under one layout resumes under another."""

from dataclasses import replace

import pytest
from torch.distributed.checkpoint import FileSystemReader

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn
from pytest_distparallel.suites.hybrid import checkpoints
from pytest_distparallel.suites.hybrid.data_parallel import ddp, fsdp2
from pytest_distparallel.suites.hybrid.layout import REST, Layout
from pytest_distparallel.suites.hybrid.tasks import GPT_TASK, make_gpt
from pytest_distparallel.suites.hybrid.training import MAX_NORM, Recipe, Trainer, adam, sgd
from pytest_distparallel.suites.pipeline.schedules import INTERLEAVED


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Recipe(Layout(pp=REST), ddp, adam), Recipe(Layout(dp=REST), fsdp2, adam)),
        (Recipe(Layout(dp=REST), fsdp2), Recipe(Layout(tp=REST), ddp)),
        (Recipe(Layout(dp=REST, tp=2), fsdp2), Recipe(Layout(dp=REST, tp=2, pp=2), ddp)),
    ],
    ids=lambda recipe: f"{recipe.layout}-{recipe.wrap.__name__}",
)
def test_run_resumes_under_another_layout(world, dist_tmp_path, before, after):
    before, after = (replace(way, layout=way.layout.on(world)) for way in (before, after))
    tp, pp = max(before.layout.tp, after.layout.tp), max(before.layout.pp, after.layout.pp)
    rows = max(before.layout.dp, after.layout.dp) * pp * before.microbatch_rows
    model, stranger = (make_gpt(world.device, tp, pp, seed, tied=False) for seed in (0, 1))
    batches = GPT_TASK.batches(model, rows, steps=3)
    reference = Reference(model, batches[0], loss_fn)

    first = Trainer(world, model, before, rows)
    first.step(batches[0])
    checkpoints.save(first, dist_tmp_path)
    second = Trainer(world, stranger, after, rows)
    checkpoints.load(second, dist_tmp_path)
    for batch in batches[1:]:
        second.step(batch)

    reference.assert_weights_match(
        second.stages,
        after.optimizer,
        batches=batches,
        max_norm=MAX_NORM,
        grad_norms=first.grad_norms + second.grad_norms,
        replicated=after.layout.dp > 1,
    )


def test_run_resumes_on_half_of_the_ranks(world, dist_tmp_path):
    half = world.size // 2 if world.size % 2 == 0 else 1
    model, stranger = (make_gpt(world.device, world.size, 1, seed, tied=False) for seed in (0, 1))
    batches = GPT_TASK.batches(model, rows=2, steps=2)
    if small := world.subworld(half):
        reference = Reference(model, batches[0], loss_fn, group=small)

    first = Trainer(world, model, Recipe(Layout(tp=world.size), ddp, sgd), rows=2)
    first.step(batches[0])
    checkpoints.save(first, dist_tmp_path)

    if small:
        second = Trainer(small, stranger, Recipe(Layout(tp=half), ddp, sgd), rows=2)
        checkpoints.load(second, dist_tmp_path, small.group)
        second.step(batches[1])
        norms = first.grad_norms + second.grad_norms
        reference.assert_weights_match(
            second.stages, sgd, batches=batches, max_norm=MAX_NORM, grad_norms=norms
        )


def test_checkpoint_has_every_weight_under_its_unsplit_name_and_shape(world, dist_tmp_path):
    layout = Layout(dp=REST, pp=2).filling(world.size) or Layout(pp=world.size)
    model = make_gpt(world.device, 1, INTERLEAVED.stage_count(layout.pp), tied=False)
    trainer = Trainer(world, model, Recipe(layout, schedule=INTERLEAVED), rows=2 * world.size)

    checkpoints.save(trainer, dist_tmp_path)

    entries = FileSystemReader(dist_tmp_path).read_metadata().state_dict_metadata
    saved = {name: entry.size for name, entry in entries.items() if name.startswith("model.")}
    assert saved == {f"model.{name}": weight.shape for name, weight in model.state_dict().items()}
