"""Right programs that use streams, most of them through torch's own code. For two ranks."""

import contextlib
import copy
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


class Block(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.recomputes = recomputes

    def forward(self, x):
        if self.recomputes is None:
            return self.layers(x)
        return checkpoint(self.layers, x, use_reentrant=self.recomputes)


def blocks(device, recomputes=None):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(recomputes) for _ in range(3))).to(device)


def train(model, device, optimizer=None, after_backward=lambda: None):
    """The host never waits, so that it orders nothing by the way."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(3):
        for _ in range(2):
            model(torch.randn(4, 8, device=device, requires_grad=True)).float().sum().backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()


HOOKS = {
    "plain": lambda: None,
    "allreduce": lambda: (None, default_hooks.allreduce_hook),
    "fp16": lambda: (None, default_hooks.fp16_compress_hook),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("as_view", [False, True])
def test_ddp(world, hook, as_view):
    model = DistributedDataParallel(
        blocks(world.device), bucket_cap_mb=1e-4, gradient_as_bucket_view=as_view
    )
    if registered := HOOKS[hook]():
        model.register_comm_hook(*registered)
    train(model, world.device)
    world.assert_same(model)


@pytest.mark.parametrize("feedback", [False, True])
def test_power_sgd(world, feedback):
    """With error feedback it really races."""
    model = DistributedDataParallel(blocks(world.device), bucket_cap_mb=1e-4)
    options = {"start_powerSGD_iter": 2, "min_compression_rate": 0.1}
    state = powerSGD_hook.PowerSGDState(None, use_error_feedback=feedback, **options)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, world.device)
    world.assert_same(model)


@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_with_an_option(world, option):
    model = DistributedDataParallel(blocks(world.device, recomputes=False), **{option: True})
    train(model, world.device)
    world.assert_same(model)


def test_ddp_with_mixed_precision(world):
    """It really races."""
    precision = nn.parallel.distributed._MixedPrecision(*[torch.bfloat16] * 3)
    train(DistributedDataParallel(blocks(world.device), mixed_precision=precision), world.device)


def test_ddp_moves_its_inputs(world):
    norm = nn.SyncBatchNorm(8).to(world.device)
    model = DistributedDataParallel(norm, device_ids=[world.device.index])
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    train(model, "cpu", optimizer)
    world.assert_same(model)


FSDP1 = {
    "plain": {},
    "prefetch": {"forward_prefetch": True, "limit_all_gathers": False},
    "original": {"use_orig_params": True, "sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP},
    "mixed": {"mixed_precision": fsdp.MixedPrecision(torch.bfloat16, torch.float32)},
    "offload": {"cpu_offload": fsdp.CPUOffload(True)},
}


@pytest.mark.parametrize("options", FSDP1)
@pytest.mark.parametrize("recomputes", [None, False])
def test_fsdp1(world, options, recomputes):
    model = fsdp.FullyShardedDataParallel(
        blocks(world.device, recomputes),
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]),
        device_id=world.device,
        **FSDP1[options],
    )
    train(model, world.device, after_backward=lambda: model.clip_grad_norm_(1.0))
    world.assert_same(model.state_dict())


def test_fsdp1_offloaded_and_not_sharded(world):
    """Before torch 2.15 it really races."""
    model = fsdp.FullyShardedDataParallel(
        blocks(world.device),
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]),
        sharding_strategy=fsdp.ShardingStrategy.NO_SHARD,
        **FSDP1["offload"],
        device_id=world.device,
        use_orig_params=True,
    )
    for waits in (model.no_sync, contextlib.nullcontext):
        with waits():
            model(torch.ones(4, 8, device=world.device)).sum().backward()


FSDP2 = {
    "plain": {},
    "kept": {"reshard_after_forward": False},
    "mixed": {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    "offload": {"offload_policy": fsdp.CPUOffloadPolicy()},
    "unpinned": {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)},
}


def sharded(model, **options):
    for module in (*model, model):
        fsdp.fully_shard(module, **options)
    return model


@pytest.mark.parametrize("options", FSDP2)
@pytest.mark.parametrize("recomputes", [None, False, True])
def test_fsdp2(world, options, recomputes):
    model = sharded(blocks(world.device, recomputes), **FSDP2[options])
    train(model, world.device)
    world.assert_same(model(torch.ones(1, 8, device=world.device)))


@pytest.mark.parametrize("shape", [(2, 1), (1, 2)])
def test_fsdp2_with_replicas(world, shape):
    model = sharded(blocks(world.device), mesh=world.mesh(replicate=shape[0], shard=shape[1]))
    model[0].set_modules_to_forward_prefetch([model[1], model[2]])
    train(model, world.device)
    world.assert_same(model(torch.ones(1, 8, device=world.device)))


@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
def test_pipelining(world, schedule):
    part = blocks(world.device)[world.rank]
    stage = pipelining.PipelineStage(part, world.rank, 2, world.device)
    steps, x = schedule(stage, 4, nn.functional.mse_loss), torch.ones(8, 8, device=world.device)
    for _ in range(3):
        steps.step(target=x) if world.rank else steps.step(x)
    assert all(parameter.grad.any() for parameter in part.parameters())


def test_activations_offloaded(world):
    model, x = blocks(world.device), torch.ones(4, 8, device=world.device)
    (expected,) = torch.autograd.grad(model(x).sum(), weight := next(model.parameters()))
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=world.device.type):
        loss = model(x).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected)


def test_backward_pass_over_two_streams(world):
    api, model = torch.get_device_module(world.device), blocks(world.device)
    main, side = api.current_stream(), api.Stream()
    for _ in range(2):
        x = model[0](torch.ones(4, 8, device=world.device))
        side.wait_stream(main)
        with api.stream(side):
            y = model[1](x)
        x.record_stream(side), y.record_stream(main), main.wait_stream(side)
        model[2](y).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("workers", [0, 1])
def test_pinned_loader(world, workers):
    total = torch.zeros((), device=world.device)
    for batch in DataLoader(torch.ones(32), 4, num_workers=workers, pin_memory=True):
        total += batch.to(world.device, non_blocking=True).sum()
    assert total == 32


@pytest.mark.parametrize("stager", ["default", "cached", "threaded", "threaded_after_a_wait"])
def test_async_save(world, dist_tmp_path, stager):
    """The stager with a thread really races, as its stream does not wait for the optimizer's."""
    model, group = sharded(blocks(world.device)), dist.new_group(backend="gloo")
    writer = dcp.FileSystemWriter(dist_tmp_path, cache_staged_state_dict=stager == "cached")
    options = {"storage_writer": writer, "process_group": group}
    if "threaded" in stager:
        choices = staging.StagingOptions(use_shared_memory=False)
        options["async_stager"] = staging.DefaultStager(choices)
    for _ in range(2):
        train(model, world.device)
        expected = copy.deepcopy(model.state_dict())
        if "wait" in stager:
            torch.accelerator.synchronize()
        saving = dcp.async_save(model.state_dict(), **options)
        if "threaded" in stager:
            saving.staging_completion.result()
            saving = saving.upload_completion
        train(model, world.device)
        saving.result()
    if "threaded" in stager:
        options["async_stager"].close()
    dcp.load(loaded := model.state_dict(), checkpoint_id=dist_tmp_path)
    assert all(torch.equal(loaded[name], expected[name]) for name in expected)


def test_save_and_whole_state(world, dist_tmp_path):
    model = sharded(blocks(world.device))
    train(model, world.device)
    dcp.save(model.state_dict(), checkpoint_id=dist_tmp_path)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    whole = get_model_state_dict(model, options=options)
    set_model_state_dict(other := sharded(blocks(world.device)), whole, options=options)
    assert all(map(torch.equal, model.parameters(), other.parameters()))


def test_gloo_with_tensors_on_the_device(world):
    if world.device.type != "cuda":
        pytest.skip("gloo takes only CUDA's")
    group = dist.new_group(backend="gloo")
    for step in range(3):
        x = torch.full((4,), world.rank + step, device=world.device)
        parts = [torch.empty_like(x) for _ in range(2)]
        (
            dist.all_gather(parts, x, group),
            dist.broadcast(x, 0, group),
            dist.all_reduce(x, group=group),
        )
    assert (x + parts[1]).tolist() == [7] * 4


def test_inputs_that_stay_as_they_are(world):
    x, whole = torch.ones(4, device=world.device), torch.ones(2, 4, device=world.device)
    works = [dist.broadcast(x, 0, async_op=True)]
    works.append(dist.all_gather_into_tensor(whole, whole[world.rank, None], async_op=True))
    total = whole[world.rank].sum() + (4 if world.rank else x.sum())
    assert all(work.wait() for work in works) and total == 8


def test_other_rows_by_index(world):
    api, table = torch.get_device_module(world.device), torch.ones(4, 2, device=world.device)
    rows, side = torch.tensor([0, 1], device=world.device), api.Stream()
    with api.stream(side):
        table[2:].zero_()
    assert table[rows].sum() == 4
    side.synchronize()


@pytest.mark.parametrize("wait", ["query", "item", "copy", "mask", "list", "barrier", "thread"])
def test_ways_for_the_host_to_wait(world, wait):
    api, x = torch.get_device_module(world.device), torch.ones(4, device=world.device)
    host, event = x.to("cpu", non_blocking=True), api.current_stream().record_event()
    (thread := threading.Thread(target=event.synchronize if wait == "thread" else None)).start()
    thread.join()
    while wait == "query" and not event.query():
        pass
    ways = {"item": x[0].item, "copy": x.cpu, "mask": lambda: x[x > 0], "list": lambda: x[[0, 1]]}
    {**ways, "barrier": dist.barrier}.get(wait, list)()
    assert host.sum() == 4


def test_a_copy_through_the_host_behind_a_slow_peer(world, dist_tmp_path):
    """Both copies are queued, and the second must see what the first has written."""
    x, host = torch.ones(4, device=world.device), torch.zeros(4).pin_memory()
    dist.all_reduce(x.clone())
    while world.rank and not (dist_tmp_path / "queued").exists():
        pass
    dist.all_reduce(x)
    back = host.copy_(x, non_blocking=True).to(world.device, non_blocking=True)
    (dist_tmp_path / "queued").touch()
    assert back.sum() == 8


def test_freed_and_given_back(world):
    api, x = torch.get_device_module(world.device), torch.ones(4, device=world.device)
    (side := api.Stream()).wait_stream(api.current_stream())
    with api.stream(side):
        total = x.sum()
    del x
    api.empty_cache()
    zeros = torch.zeros(4, device=world.device)
    side.synchronize()
    assert total == 4 and not zeros.any()


def test_a_forked_child_and_a_download(world):
    host = torch.ones(4, device=world.device).to("cpu", non_blocking=True)
    assert sum(DataLoader(torch.ones(2), num_workers=1)) == 2
    torch.accelerator.synchronize()
    assert host.numpy().sum() == 4


def test_strided_pinned_tensors_go_through_a_temporary(world):
    host = torch.ones(4, 8).pin_memory()
    x = host[:, :4].to(world.device, non_blocking=True)
    host.zero_()
    host[:, 4:].copy_(x, non_blocking=True)
    assert host.sum() == 16


def test_an_array_of_two_slots(world):
    host, x = torch.zeros(2, 4).pin_memory(), torch.ones(4, device=world.device)
    host[0].copy_(x), host[1].copy_(x, non_blocking=True)
    assert host.numpy()[0].sum() == 4


def test_small_and_large_blocks_share_no_memory(world):
    api, x = torch.get_device_module(world.device), torch.ones(1, device=world.device)
    (side := api.Stream()).wait_stream(api.current_stream())
    with api.stream(side):
        total = x.sum()
    del x
    torch.zeros(1 << 20, device=world.device), side.synchronize()
    assert total == 1


def test_a_subclass_still_knows_its_methods(world):
    known = {torch.Tensor.tolist}

    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *rest):
            return "own" if function in known else super().__torch_function__(function, *rest)

    _host = torch.ones(4, device=world.device).to("cpu", non_blocking=True)
    assert torch.ones(1).as_subclass(Own).tolist() == "own"


def test_uploads_on_a_thread_while_another_waits(world):
    x, stream = torch.ones(4, device=world.device), torch.accelerator.current_stream()
    kept = torch.ones(4).pin_memory().untyped_storage()

    def upload():
        torch.accelerator.set_device_index(world.device.index)
        for _ in range(2000):
            torch.ones(4096).pin_memory().to(world.device, non_blocking=True)
            x.untyped_storage().copy_(kept, non_blocking=True)

    (thread := threading.Thread(target=upload)).start()
    while thread.is_alive():
        stream.record_event().synchronize()
    assert x.sum() == 4


def test_a_thread_offloads_without_setting_its_device(world):
    x, copies = torch.ones(4, device=world.device), []
    (
        thread := threading.Thread(target=lambda: copies.append(x.to("cpu", non_blocking=True)))
    ).start()
    thread.join(), torch.accelerator.synchronize()
    assert copies[0].sum() == 4
