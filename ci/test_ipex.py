"""The sharded GPT under intel-extension-for-pytorch. Only the torch 2.8 job runs this file.

It never skips, so that job cannot pass without IPEX.
"""

import pytest
import torch
from torch.distributed.tensor.parallel import parallelize_module

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import make_plan


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.world(isolate=True)  # Importing IPEX replaces kernels for good.
def test_sharded_gpt_trains_through_ipex_optimize(world):
    # On the ranks only: beside another torch, this import can end the process.
    import intel_extension_for_pytorch as ipex

    config = GPTConfig.fitting(tp=world.size)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)

    # IPEX replaces layer_norm with a kernel that has no gradient on DTensors, so norms stay plain.
    plan = {path: style for path, style in make_plan().items() if not path.endswith("norm")}
    parallelize_module(model, world.mesh(tp=-1), plan)
    # Its fused optimizer kernels take no DTensors either.
    model, optimizer = ipex.optimize(
        model, optimizer=sgd(model), inplace=True, fuse_update_step=False
    )
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    reference.assert_weights_match(model, sgd, steps=2, losses=losses)
