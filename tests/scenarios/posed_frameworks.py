"""Trainer and Lightning, set up as for GPUs, train as the unsharded model does."""

import lightning
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, StackDataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from pytest_distparallel.parity import Reference

TOKENS = torch.arange(8 * 6).reshape(8, 6) * 7 % 16


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def test_trainer_with_fsdp2(world, dist_tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.5)
    ).cuda()
    batches = [{"input_ids": rows, "labels": rows} for rows in TOKENS.cuda().split(4)]
    reference = Reference(model, batches[0], lambda model, batch: model(**batch).loss)
    args = TrainingArguments(
        dist_tmp_path,
        fsdp=True,
        fsdp_config={"version": 2},
        optim="sgd",
        learning_rate=0.5,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_steps=2,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, train_dataset=StackDataset(input_ids=TOKENS, labels=TOKENS))
    trainer.train()
    weight = model.model.layers[0].mlp.up_proj.weight
    assert isinstance(weight, DTensor) and weight.to_local().shape == (4, 16)
    assert weight.device == world.device
    reference.assert_weights_match(model, sgd, batches=batches)


class Bigrams(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))

    def training_step(self, rows):
        return F.cross_entropy(self.layers(rows[:, :-1]).transpose(1, 2), rows[:, 1:])

    def configure_optimizers(self):
        return sgd(self)


def test_lightning_with_ddp(world):
    reference = Reference(Bigrams().cuda(), TOKENS.cuda(), Bigrams.training_step)
    model = Bigrams()
    trainer = lightning.Trainer(accelerator="gpu", strategy="ddp", max_epochs=2, barebones=True)
    trainer.fit(model, DataLoader(TOKENS, batch_size=4, pin_memory=True))
    assert (trainer.world_size, trainer.strategy.root_device) == (world.size, world.device)
    reference.assert_weights_match(model.cuda(), sgd, steps=2, replicated=True)
