"""accelerate, Trainer and Lightning train as the unsharded model does, unless a bug is planted."""

import contextlib

import lightning
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader, StackDataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from pytest_distparallel import WrongResult
from pytest_distparallel.parity import Reference

pytestmark = [
    pytest.mark.world(2),
    pytest.mark.filterwarnings("error::pytest_distparallel.parity.WeakCheckWarning"),
]
# A step takes two rows in each of two microbatches on each of two ranks.
ROWS, PADDING = 8, -100


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def text(rows):
    """Rows of 2 to 9 tokens."""
    tokens = torch.randint(16, (rows, 9), generator=torch.Generator().manual_seed(1))
    lengths = 2 + torch.arange(rows) * 7 % 11 % 8
    labels = tokens.masked_fill(torch.arange(9) >= lengths[:, None], PADDING)
    return {"input_ids": tokens, "labels": labels}


def steps_of(data):
    parts = zip(*(tensor.split(ROWS) for tensor in data.values()), strict=True)
    return [dict(zip(data, part, strict=True)) for part in parts]


def bigrams(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))


def loss_of(model, batch, reduction="mean"):
    logits = model(batch["input_ids"][:, :-1])
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:], reduction=reduction)


def count_tokens(batch):
    return (batch["labels"][:, 1:] != PADDING).sum()


def caught_if(bug):
    return pytest.raises(WrongResult, match="weight") if bug else contextlib.nullcontext()


def train_with_accelerate(model, data, folder, bug, resume):
    """One step, which is the second if it resumes."""
    accelerator = Accelerator(gradient_accumulation_steps=2)
    loader = DataLoader(StackDataset(**data), batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    if resume:
        accelerator.load_state(folder)
        if bug != "data_from_the_start":
            loader = accelerator.skip_first_batches(loader, 2)
    batches = iter(loader)
    microbatches = [next(batches), next(batches)]
    tokens = accelerator.reduce(sum(map(count_tokens, microbatches)), "sum")
    for batch in microbatches:
        with accelerator.accumulate(model):
            # accelerate divides by the microbatches, and DDP by the ranks.
            weighted = loss_of(model, batch, "sum") * 2 * accelerator.num_processes / tokens
            accelerator.backward(loss_of(model, batch) if bug == "mean_of_means" else weighted)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return model


@pytest.mark.parametrize("bug", [None, "mean_of_means", "data_from_the_start"])
def test_accelerate(dist_tmp_path, bug):
    # It steps at the end of the data in any case, so there are rows to spare.
    data = text(3 * ROWS)
    batches = steps_of(data)[:2]
    reference = Reference(bigrams(0), batches[0], loss_of)
    train_with_accelerate(bigrams(0), data, dist_tmp_path, bug, resume=False)
    model = train_with_accelerate(bigrams(1), data, dist_tmp_path, bug, resume=True)
    with caught_if(bug):
        reference.assert_weights_match(model, sgd, batches=batches)


@pytest.mark.parametrize("bug", [None, "repeated_rows"])
def test_accelerate_gathers_for_metrics(bug):
    """Each row is as long as its text, and one is repeated to fill the last batch."""
    accelerator, model, tokens = Accelerator(), bigrams(0), text(5)["input_ids"]
    rows = [row[: 3 + index] for index, row in enumerate(tokens)]

    def predict(model, rows):
        return torch.nn.utils.rnn.pad_sequence([model(row) for row in rows], batch_first=True)

    reference = Reference(model, rows, predict)
    gather = accelerator.gather if bug else accelerator.gather_for_metrics
    with torch.no_grad():
        loader = accelerator.prepare(DataLoader(rows))
        parts = [gather(accelerator.pad_across_processes(model(row), dim=1)) for row in loader]
    logits = torch.cat([F.pad(part, (0, 0, 0, 7 - part.size(1))) for part in parts])
    with pytest.raises(WrongResult, match="shape") if bug else contextlib.nullcontext():
        reference.assert_outputs_match(model, logits, replicated=True)


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.5))


def trainer_for(model, data, folder, **more):
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        max_grad_norm=0,
        lr_scheduler_type="constant",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **more,
    )
    return Trainer(model, args, train_dataset=StackDataset(**data), optimizers=(sgd(model), None))


@pytest.mark.parametrize("bug", [None, "each_rank_counts_its_own_tokens"])
def test_trainer(world, dist_tmp_path, bug):
    data = text(2 * ROWS)
    batches, counting = steps_of(data), {"average_tokens_across_devices": not bug}
    reference = Reference(llama(0), batches[0], lambda model, batch: model(**batch).loss)
    trainer_for(llama(0), data, dist_tmp_path, max_steps=1, **counting).train()
    torch.distributed.barrier()
    trainer = trainer_for(llama(1), data, dist_tmp_path, max_steps=2, **counting)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.args.world_size == world.size
    with caught_if(bug):
        reference.assert_weights_match(trainer.model_wrapped, sgd, batches=batches)


def test_trainer_gathers_for_metrics(dist_tmp_path):
    model, data = llama(0), text(5)
    reference = Reference(model, data, lambda model, batch: model(**batch).logits)
    logits = trainer_for(model, data, dist_tmp_path).predict(StackDataset(**data)).predictions
    reference.assert_outputs_match(model, torch.from_numpy(logits), replicated=True)


class Bigrams(lightning.LightningModule):
    def __init__(self, seed, tokens_in_a_step=None):
        super().__init__()
        self.layers, self.tokens_in_a_step = bigrams(seed), tokens_in_a_step

    def training_step(self, batch):
        if self.tokens_in_a_step is None:
            return loss_of(self.layers, batch)
        # Lightning divides by the microbatches, and DDP by the ranks.
        shares = 2 * self.trainer.world_size
        return loss_of(self.layers, batch, "sum") * shares / self.tokens_in_a_step

    def configure_optimizers(self):
        return sgd(self)


@pytest.mark.parametrize("bug", [None, "mean_of_means"])
def test_lightning(world, dist_tmp_path, bug):
    """An epoch is one step, and the second begins from a checkpoint."""
    data, file = text(ROWS), dist_tmp_path / "last.ckpt"
    reference = Reference(Bigrams(0), data, Bigrams.training_step)
    loader = DataLoader(StackDataset(**data), batch_size=2)
    for epoch, checkpoint in enumerate([None, file]):
        model = Bigrams(epoch, None if bug else count_tokens(data))
        trainer = lightning.Trainer(accumulate_grad_batches=2, max_epochs=epoch + 1, barebones=True)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(file)
    assert (trainer.world_size, trainer.global_rank) == (world.size, world.rank)
    with caught_if(bug):
        reference.assert_weights_match(model, sgd, steps=2, replicated=True)
