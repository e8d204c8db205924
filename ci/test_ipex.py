"""The sharded GPT under intel-extension-for-pytorch. Only the torch 2.8 job runs this file.

It never skips, so that job cannot pass without IPEX.
"""

import torch
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard

from pytest_distparallel.parity import Reference


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def test_sharded_gpt_trains_through_ipex_optimize(world):
    # On the ranks only: beside another torch, this import can end the process.
    import intel_extension_for_pytorch as ipex

    config = GPTConfig.fitting(tp=world.size)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)

    shard(model, world.mesh(tp=-1))
    model, optimizer = ipex.optimize(model, optimizer=sgd(model), inplace=True)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    reference.assert_weights_match(model, sgd, steps=2, losses=losses)
