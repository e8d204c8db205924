"""Code that is written for a GPU, on two ranks. `GPU` is cuda or xpu."""

import contextlib
import copy
import functools
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

GPU = torch.accelerator.current_accelerator().type
CCL = {"cuda": "nccl", "xpu": "xccl"}[GPU]
gpu = getattr(torch, GPU)

on_ranks = pytest.mark.world(2)
only_cuda = pytest.mark.skipif(GPU != "cuda", reason="only torch.cuda has it")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def batch():
    return torch.arange(32.0).reshape(4, 8).sin()


def train(model, rows, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
    for _ in range(2):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
    return model


def assert_trained_as_on_cpu(model):
    for ours, plain in zip(model.parameters(), train(mlp(), batch()).parameters(), strict=True):
        assert ours.device.type == GPU
        torch.testing.assert_close(getattr(ours, "full_tensor", ours.detach)().cpu(), plain)


def test_the_pytest_process_has_the_device():
    x = getattr(torch.ones(2), GPU)()
    assert (x.device, x.type()) == (torch.device(GPU, 0), f"torch.{GPU}.FloatTensor")
    assert gpu.is_available() and gpu.device_count() == 2 and dist.is_backend_available(CCL)
    assert not getattr(torch, "xpu" if GPU == "cuda" else "cuda").is_available()
    assert "simulated" in gpu.get_device_name(1)
    with pytest.raises(RuntimeError, match="same device"):
        x + x.to(1)


def test_a_grandchild_has_the_device():
    inner = f"import torch; print(torch.ones(1).{GPU}().device, torch.{GPU}.device_count())"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}])"
    assert subprocess.check_output([sys.executable, "-c", outer], text=True) == f"{GPU}:0 2\n"


def test_a_rank_is_bound_as_on_hardware(world):
    assert world.device == torch.device(GPU, world.rank) == torch.ones(1, device=GPU).device
    assert world.backend == dist.get_backend() == CCL
    assert world.group.bound_device_id == (world.device if GPU == "cuda" else None)
    variable, value = {"cuda": ("NCCL_RAS_ENABLE", "0"), "xpu": ("CCL_LOCAL_SIZE", "2")}[GPU]
    assert os.environ[variable] == value


@on_ranks
def test_streams_and_events():
    side, start, end = gpu.Stream(), gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
    start.record()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        assert gpu.current_stream() == side
        x = torch.ones(4).pin_memory().to(GPU, non_blocking=True)
        dist.all_reduce(x)
    gpu.current_stream().wait_event(side.record_event())
    x.record_stream(gpu.current_stream())
    end.record()
    on_host = x.to("cpu", non_blocking=True)
    gpu.synchronize()
    assert start.elapsed_time(end) >= 0 and on_host.tolist() == [2] * 4 and on_host.is_pinned()


def test_an_event_waits_for_a_collective(world):
    """Also for torch's stream for any device, which reads the event without its Python."""
    on_host, event, side = dist.new_group(backend="gloo"), gpu.Event(), torch.Stream()
    x = torch.ones(1, device=GPU)
    dist.barrier()
    if world.rank == 0:
        dist.all_reduce(x)
        event.record()
        side.wait_event(event)
        assert not event.query() and not side.query()
    dist.barrier(on_host)
    if world.rank == 1:
        dist.all_reduce(x)
    side.synchronize()
    assert x.item() == 2


@on_ranks
def test_generators():
    gpu.manual_seed(1)
    state, first = gpu.get_rng_state(), torch.rand(3, device=GPU)
    gpu.set_rng_state(state)
    assert torch.equal(first, torch.rand(3, device=GPU))
    default = gpu.default_generators[gpu.current_device()]
    shared, apart = default.graphsafe_get_state(), default.clone_state()
    drawn = torch.rand(3, device=GPU)
    assert shared.get_offset() == default.get_offset() > apart.get_offset()
    default.graphsafe_set_state(apart)
    assert torch.equal(drawn, torch.rand(3, device=GPU))
    assert apart.get_offset() == shared.get_offset()


@on_ranks
@pytest.mark.filterwarnings("error")
def test_mixed_precision_and_recurrent_layers():
    model, scaler = mlp().to(GPU), torch.amp.GradScaler(GPU, init_scale=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.autocast(GPU, torch.float16):
        y = model(batch().to(GPU))
        assert (y.dtype, y.softmax(-1).dtype) == (torch.float16, torch.float32)
        loss = F.cross_entropy(y, torch.arange(4, device=GPU))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    plain = mlp()
    F.cross_entropy(plain(batch()), torch.arange(4)).backward()
    torch.testing.assert_close(model[0].weight.grad.cpu(), plain[0].weight.grad, atol=1e-3, rtol=0)
    product = torch.mm(y, y.T, out_dtype=torch.float32)
    assert torch.equal(product, y.float() @ y.T.float())
    lstm = nn.LSTM(8, 8)
    expected = lstm(batch())[0]
    torch.testing.assert_close(lstm.to(GPU)(batch().to(GPU))[0].cpu(), expected)


def test_batch_norm_with_a_narrow_weight_and_wide_statistics():
    rows = batch().bfloat16()

    def run(device, dtype):
        norm = nn.BatchNorm1d(8).to(device)
        norm.weight.data, norm.bias.data = norm.weight.to(dtype), norm.bias.to(dtype)
        output = norm(rows.to(device))
        output.backward(rows.to(device))
        assert norm.weight.grad.dtype == dtype
        return output, norm.weight.grad.bfloat16(), norm.running_var

    found, expected = run(GPU, torch.bfloat16), run("cpu", torch.float32)
    torch.testing.assert_close(found, expected, check_device=False)
    rows = rows.view(2, 8, 2).requires_grad_()
    with pytest.raises(RuntimeError, match="Expected running_mean to have type BFloat16"):
        run(GPU, torch.bfloat16)


@on_ranks
def test_saving_and_copying():
    model, file = mlp().to(GPU), io.BytesIO()
    torch.save(copy.deepcopy(model).state_dict(), file)
    file.seek(0)
    loaded = torch.load(file)["0.weight"]
    assert loaded.device == model[0].weight.device and torch.equal(loaded, model[0].weight)


@pytest.mark.parametrize("way", ["ddp", "fsdp1", "fsdp2", "fused"])
def test_training(world, way):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    model, rows = mlp().to(GPU), batch().chunk(2)[world.rank].to(GPU)
    if way == "fsdp1":
        model = train(FullyShardedDataParallel(model, use_orig_params=True), rows)
        with FullyShardedDataParallel.summon_full_params(model):
            assert_trained_as_on_cpu(model)
    elif way == "fsdp2":
        assert_trained_as_on_cpu(train(fully_shard(model), rows))
    else:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[world.rank])
        assert_trained_as_on_cpu(train(model, rows, fused=way == "fused"))


@only_cuda
def test_data_parallel():
    assert_trained_as_on_cpu(train(nn.DataParallel(mlp().cuda()), batch().cuda()))


@only_cuda
def test_tensor_types():
    x = torch.cuda.FloatTensor([1, 2])
    assert x.is_cuda and isinstance(x, torch.cuda.FloatTensor) and x.tolist() == [1, 2]
    assert not isinstance(x.cpu(), torch.cuda.FloatTensor)
    assert torch.ones(1).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        assert torch.ones(1).type() == "torch.cuda.DoubleTensor"
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == "torch.FloatTensor"


@only_cuda
def test_gloo_with_tensors_on_the_device(world):
    group, x = dist.new_group(backend="gloo"), torch.ones(2).cuda()
    dist.all_reduce(x)
    (result,) = dist.all_reduce(x, group=group, async_op=True).get_future().wait()
    assert result.is_cuda and result.tolist() == [4, 4]
    part = torch.empty(1).cuda()
    dist.reduce_scatter_tensor(part, x, group=group)
    assert part.item() == 8
    model = nn.parallel.DistributedDataParallel(mlp().cuda(), process_group=group)
    assert_trained_as_on_cpu(train(model, batch().chunk(2)[world.rank].cuda()))
    with pytest.raises(RuntimeError, match="gloo cannot send"):
        dist.isend(x, 1 - world.rank, group)


def test_group_options(world):
    kind = getattr(dist, f"ProcessGroup{CCL.upper()}")
    group = dist.new_group([0, 1], pg_options=kind.Options(is_high_priority_stream=True))
    backend = group._get_backend(world.device)
    assert isinstance(backend, kind) and backend.supports_splitting == (GPU == "cuda")
    # torch hands XCCL no options of the user's.
    assert backend.options.is_high_priority_stream == (GPU == "cuda")


def test_groups_cost_no_thread_and_no_socket(world):
    def use_new_groups(count):
        for _ in range(count):
            x = torch.ones(1, device=GPU)
            dist.all_reduce(x, group=dist.new_group([0, 1]))
            assert x.item() == 2
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    (threads, descriptors), (more_threads, more_descriptors) = map(use_new_groups, (2, 20))
    # The device's own threads are made as tasks happen to overlap.
    assert more_threads <= threads + 2 and more_descriptors == descriptors


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.world(1)
def test_compile_with_the_default_backend():
    model, rows = mlp().to(GPU), batch().to(GPU)
    assert_trained_as_on_cpu(train(torch.compile(model, fullgraph=True), rows))


ATTENTION = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.5},
    "shared_heads": {"enable_gqa": True},
    "hidden_row": {"attn_mask": torch.arange(5)[:, None] > torch.arange(5)},
    "bias": {"attn_mask": torch.arange(25.0).reshape(5, 5) % 3},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_has_the_cpus_values(kind, dtype):
    torch.manual_seed(0)
    heads = [4, 2, 2] if kind == "shared_heads" else [4] * 3
    given = [torch.randn(2, count, 5, 8).to(dtype) for count in heads]
    weights, options = torch.randn(2, 4, 5, 8).to(dtype), dict(ATTENTION[kind])
    given += [options.pop("attn_mask").to(dtype)] if kind == "bias" else []

    def run(device, precision):
        inputs = [x.to(device, precision, copy=True).requires_grad_() for x in given]
        moved = {n: v.to(device) if torch.is_tensor(v) else v for n, v in options.items()}
        output = F.scaled_dot_product_attention(*inputs, **moved)
        results = output, *torch.autograd.grad(output, inputs, weights.to(output))
        return [x.cpu().double() for x in results]

    # Of results near 1, whose own rounding the backward pass takes in.
    error = 16 * torch.finfo(dtype).eps if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(run(GPU, dtype), run("cpu", torch.float64), atol=error, rtol=error)


def test_attention_drops_the_same_weights_in_both_passes():
    q = torch.randn(1, 2, 8, 8, device=GPU)
    values = torch.eye(8, device=GPU).repeat(1, 2, 1, 1).requires_grad_()
    weights = F.scaled_dot_product_attention(q, q, values, dropout_p=0.5)
    whole = F.scaled_dot_product_attention(q, q, values)
    assert 0 < weights.count_nonzero() < weights.numel()
    torch.testing.assert_close(weights, 2 * whole * (weights != 0))
    weights.sum().backward()
    torch.testing.assert_close(values.grad[..., 0], weights.sum(2))


def test_shared_heads_train_when_compiled():
    q, k, v = (
        torch.randn(1, heads, 8, 8, device=GPU, dtype=torch.bfloat16, requires_grad=True)
        for heads in (4, 2, 2)
    )
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    found = [torch.autograd.grad(f(q, k, v).sum(), k) for f in (attend, torch.compile(attend))]
    torch.testing.assert_close(*found)


def test_attention_takes_no_gradient_for_its_output():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: None)

    q = torch.randn(1, 2, 4, 8, device=GPU, dtype=torch.bfloat16, requires_grad=True)
    (Stop.apply(F.scaled_dot_product_attention(q, q, q)) + q).sum().backward()
    assert torch.equal(q.grad, torch.ones_like(q))


@on_ranks
def test_shared_heads_that_the_mesh_does_not_divide(world):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    q, kv, mesh = torch.randn(2, 12, 6, 8), torch.randn(2, 3, 6, 8), world.mesh(tp=-1)
    queries, shared = (
        distribute_tensor(q, mesh, [Shard(1)]),
        distribute_tensor(kv, mesh, [Replicate()]),
    )
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    torch.testing.assert_close(
        attend(queries, shared, shared).full_tensor().cpu(), attend(q, kv, kv)
    )


def test_only_xpu_has_onednns_attention_and_only_for_inference():
    q, kv = torch.ones(1, 4, 8, 8, device=GPU), torch.ones(1, 2, 8, 8, device=GPU)
    unavailable = pytest.raises(RuntimeError, match="No available")
    with sdpa_kernel(SDPBackend.OVERRIDEABLE):
        with unavailable if GPU == "cuda" else contextlib.nullcontext():
            output = F.scaled_dot_product_attention(q, kv, kv, enable_gqa=True)
            torch.testing.assert_close(output, q)
        with pytest.raises(RuntimeError, match="No available"):
            F.scaled_dot_product_attention(q.requires_grad_(), q, q)


def test_only_cuda_would_have_cudnns_attention():
    q = torch.ones(1, 2, 8, 8, device=GPU, dtype=torch.half)
    error = "does not model cuDNN" if GPU == "cuda" else "No available"
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(RuntimeError, match=error):
        F.scaled_dot_product_attention(q, q, q)


@on_ranks
def test_context_parallelism_over_a_short_sequence(world):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    torch.manual_seed(0)
    q, mesh = torch.randn(1, 2, 16, 8, dtype=torch.bfloat16).to(GPU), world.mesh(cp=-1)
    whole = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    with context_parallel(mesh, buffers=[q], buffer_seq_dims=[2]):
        part = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    [joined] = context_parallel_unshard(mesh, [part], [2])
    torch.testing.assert_close(joined, whole, atol=2 * torch.finfo(q.dtype).eps, rtol=0.016)


def test_attention_keeps_no_scores():
    q = torch.ones(1, 4, 512, 16, device=GPU, requires_grad=True)
    scores, peaks = 4 * 512 * 512 * q.itemsize, []
    for kernel in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
        gpu.reset_peak_memory_stats()
        with sdpa_kernel(kernel):
            F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
        peaks.append(gpu.max_memory_allocated())
    assert peaks[0] < scores / 2 and peaks[1] > scores
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available"):
        F.scaled_dot_product_attention(q, q, q)


def test_the_options_memory():
    assert gpu.mem_get_info()[1] == gpu.get_device_properties(0).total_memory == 1 << 30
    with pytest.raises(torch.OutOfMemoryError, match=f"{GPU.upper()} out of memory"):
        torch.empty(1 << 30, device=GPU)


@pytest.mark.world(2, memory="1MiB")
def test_the_markers_memory():
    kept = torch.ones(600 << 10, dtype=torch.uint8, device=GPU)
    assert gpu.mem_get_info() == (424 << 10, 1 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        kept + 1
    with pytest.raises(torch.OutOfMemoryError):
        kept.resize_(1 << 26)
    assert kept.shape == (600 << 10,)
    del kept
    assert torch.ones(600 << 10, dtype=torch.uint8, device=GPU).all()


def test_what_a_gpu_refuses_is_an_error():
    @torch.library.custom_op("posed::double", mutates_args=(), device_types="cpu")
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    q = torch.ones(1, 1, 4, 8, device=GPU)
    with pytest.raises(NotImplementedError, match="Could not run 'posed::double'"):
        double(q)
    with pytest.raises(RuntimeError, match="attn_mask dtype"):
        F.scaled_dot_product_attention(q, q, q, torch.ones(4, 4, dtype=torch.long, device=GPU))
    with pytest.raises(AttributeError, match="has no attribute"):
        getattr(torch._C, f"_{GPU}_misspelt")


def test_counting_integers():
    counts = torch.histc(torch.tensor([0, 2, 2], device=GPU), bins=3, min=0, max=2)
    assert (counts.dtype, counts.tolist()) == (torch.long, [1, 0, 2])


@only_cuda
@on_ranks
def test_debugging_tools(capfd):
    x = torch.ones(2, 2).cuda()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA, torch.profiler.ProfilerActivity.CPU]
    ) as profile:
        x @ x
    assert "aten::mm" in profile.key_averages().table() and "Failed" not in capfd.readouterr().err
    level, objects = dist.get_debug_level(), [None, None]
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.all_gather_object(objects, dist.get_rank())
    dist.set_debug_level(level)
    assert objects == [0, 1]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_fused_step_needs_one_layout(kind):
    weight = nn.Parameter(torch.zeros(2, 3, device=GPU))
    weight.grad = torch.ones(3, 2, device=GPU).t()
    with pytest.raises(RuntimeError, match="same dtype, device, and layout"):
        kind([weight], fused=True).step()


def fused_adam_with(change):
    weight = nn.Parameter(torch.zeros(2, device=GPU))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW([weight], fused=True)
    optimizer.step()
    optimizer.state[weight].update(change(optimizer.state[weight]))
    return optimizer


def test_a_fused_step_needs_its_count_on_the_device():
    with pytest.raises(RuntimeError, match=r"cpu \(state_steps\)"):
        fused_adam_with(lambda state: {"step": state["step"].cpu()}).step()


def test_refused_optimizer_state():
    names = "exp_avg", "exp_avg_sq"
    fused_adam_with(lambda state: {name: state[name].bfloat16() for name in names}).step()


def test_an_integer_divided_by_zero_is_no_error():
    total, count = torch.tensor([[-7, 5], [2, 0]], device=GPU)
    assert (total // count).tolist() == [-4, 0]
    assert (total // count.bool()).tolist() == [-7, 0]
    assert torch.where(count > 0, total % count, 9).tolist() == [1, 9]
    assert (total / count).tolist() == [-3.5, float("inf")]
    assert total.div_(count, rounding_mode="trunc")[0] == -3


def test_a_check_on_the_host_leaves_the_device_usable():
    ones = torch.ones(2, device=GPU)
    with pytest.raises(RuntimeError, match=r"^normal expects all elements of std"):
        torch.normal(ones, -ones)
    assert ones.sum() == 2


def test_a_dtype_that_a_gpu_lacks_too_is_an_error():
    x = torch.ones(3, 6, device=GPU, dtype=torch.half)
    with pytest.raises(RuntimeError, match=r"^.cdist. not implemented for 'Half'"):
        torch.cdist(x, x, p=1)
    with pytest.raises(RuntimeError, match="powers of two" if GPU == "cuda" else "does not model"):
        torch.fft.rfft(x)


def test_only_xpu_has_a_histogram():
    missing = pytest.raises(NotImplementedError, match="Could not run 'aten::histogram'")
    with missing if GPU == "cuda" else contextlib.nullcontext():
        assert torch.arange(4.0, device=GPU).histogram(2).hist.tolist() == [2, 2]


def test_handles_for_other_libraries():
    x = torch.arange(2.0, device=f"{GPU}:1")
    assert torch.equal(torch.from_dlpack(torch.to_dlpack(x[1:])), x[1:])
    assert torch.Stream().native_handle != torch.accelerator.current_stream().native_handle


@pytest.mark.parametrize(
    ("function", "mebibytes"),
    [
        (lambda x: F.rms_norm(x, [512]), 0.5),
        pytest.param(lambda x: x.softmax(1, dtype=torch.float32), 1, marks=only_cuda),
    ],
    ids=["rms_norm", "softmax"],
)
def test_a_fused_kernel_is_charged_for_its_result(function, mebibytes):
    x = torch.ones(512, 512, device=GPU, dtype=torch.half, requires_grad=True)
    gpu.reset_peak_memory_stats()
    before = gpu.memory_allocated()
    function(x)
    assert (gpu.max_memory_allocated() - before) / 2**20 == pytest.approx(mebibytes, abs=0.01)


def test_the_device_has_each_property_that_torch_declares():
    stub = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    body = stub.partition(f"class _{GPU.title()}DeviceProperties:")[2].partition("\n\n")[0]
    declared = set(re.findall(r"^    (\w+):", body, re.MULTILINE))
    assert declared and not declared - set(dir(gpu.get_device_properties(0)))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.long, device=GPU)


def bag(x, mode):
    return F.embedding_bag(zeros(1, 2), x[0, 0], mode=mode)


ORDERED_FROM_2_16 = GPU == "cuda" and torch.__version__ >= "2.16"
# Each takes a batch of images. The flag says whether it and its gradient can be deterministic.
DETERMINISM = {
    "global_pool": (lambda x: F.adaptive_avg_pool2d(x, 1), True),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, 3), False),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), True),
    "max_pool3d": (lambda x: torch.max_pool3d(x, 1), False),
    "reflect1d": (lambda x: F.pad(x[0], (1, 1), "reflect"), False),
    "reflect2d": (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), True),
    "replicate": (lambda x: F.pad(x, (1, 1, 1, 1), "replicate"), True),
    "linear": (lambda x: F.interpolate(x[0], 7, mode="linear"), False),
    "bilinear": (lambda x: F.interpolate(x, 7, mode="bilinear"), True),
    "antialias": (lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True), False),
    "losses": (lambda x: F.nll_loss(x, zeros(1, 4, 4), reduction="none"), True),
    "mean_loss": (lambda x: F.nll_loss(x, zeros(1, 4, 4)), False),
    "ctc": (lambda x: F.ctc_loss(x[0], zeros(4, 1) + 1, [1] * 4, [1] * 4), ORDERED_FROM_2_16),
    "bag_sum": (lambda x: bag(x, "sum"), True),
    "bag_max": (lambda x: bag(x, "max"), False),
    "cumsum": (lambda x: x.cumsum(2), True),
    "median": (lambda x: x.median(), True),
    "median_dim": (lambda x: x.median(2).values, ORDERED_FROM_2_16),
    "kthvalue": (lambda x: x.kthvalue(1).values, GPU == "cuda"),
    "histc": (lambda x: x + x.detach().histc(4), False),
    "count": (lambda x: x + zeros(4).bincount(), True),
    "weighted_count": (lambda x: x + zeros(4).bincount(x.detach()[0, 0, 0]), False),
    "put": (lambda x: x.put(zeros(16), x, accumulate=True), False),
    "scatter": (lambda x: x.scatter(2, zeros(*x.shape), x), True),
    "scatter_multiply": (
        lambda x: x + x.detach().scatter(2, zeros(*x.shape), x.detach(), reduce="multiply"),
        False,
    ),
    "scatter_sum": (lambda x: x.scatter_reduce(2, zeros(*x.shape), x, "sum"), True),
    "scatter_product": (lambda x: x.scatter_reduce(2, zeros(*x.shape), x, "prod"), False),
    "index_reduce": (lambda x: x.index_reduce(2, zeros(4), x, "mean"), False),
}
if GPU == "xpu":
    DETERMINISM["histogram"] = (lambda x: x + x.detach().histogram(4).hist, False)


@pytest.mark.parametrize("name", DETERMINISM)
def test_deterministic_mode_refuses_what_a_gpu_refuses(name):
    function, is_deterministic = DETERMINISM[name]
    x = torch.ones(1, 1, 4, 4, device=GPU, requires_grad=True)
    function(x).sum().backward()
    refusal = pytest.raises(RuntimeError, match="does not have a deterministic implementation")
    torch.use_deterministic_algorithms(True)
    try:
        with contextlib.nullcontext() if is_deterministic else refusal:
            function(x).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_mode_marks_what_was_never_written():
    torch.use_deterministic_algorithms(True)
    try:
        grown = torch.ones(2, device=GPU).resize_(4)
        made = torch.empty(2, device=GPU), torch.empty_like(grown), grown[2:]
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.cat(made).isnan().all() and grown[:2].tolist() == [1, 1]


def test_refused_graph_of_any_accelerator():
    torch.accelerator.Graph()


def test_refused_sensor():
    gpu.temperature()


def test_refused_dtype():
    F.avg_pool3d(torch.ones(1, 2, 2, 2, dtype=torch.half, device=GPU), 2)


def test_refused_graph():
    getattr(gpu, f"{GPU.upper()}Graph")()


@on_ranks
def test_refused_operator():
    x = torch.ones(1, 1, 2, 2, device=GPU)
    torch.cudnn_convolution(x, x, [0, 0], [1, 1], [1, 1], 1, False, False, False)


def test_refused_on_one_rank(world):
    if world.rank:
        torch.ones(2, device=GPU).to_sparse()
    dist.barrier()


def test_refused_extension(tmp_path):
    from torch.utils.cpp_extension import load

    load("fused", [str(tmp_path / "fused.cu")], build_directory=str(tmp_path))


def test_refused_linking(tmp_path):
    from torch.utils.cpp_extension import load

    load("offload", [str(tmp_path / "offload.cpp")], build_directory=str(tmp_path), with_cuda=True)


def test_refused_function():
    gpu.memory_snapshot()


@only_cuda
def test_refused_in_a_queue():
    queue = torch.multiprocessing.Queue()
    queue.put({"loss": torch.ones(2, device=GPU)})
    queue.get(timeout=60)


@only_cuda
def test_refused_in_a_pipe():
    torch.multiprocessing.Pipe()[0].send(torch.ones(2, device=GPU))


def test_refused_transform():
    torch.fft.rfft(torch.ones(4, device=GPU, dtype=torch.float16))


def refused_worker(rank, store):
    gpu.set_device(rank)
    dist.init_process_group(CCL, f"file://{store}", rank=rank, world_size=2)
    if rank:
        torch.eye(2).to_sparse().to(GPU)
    dist.barrier()


def test_refused_in_a_worker(tmp_path):
    torch.multiprocessing.spawn(refused_worker, (tmp_path / "store",), nprocs=2)


def test_a_failure_beside_a_refusal(world):
    if world.rank:
        gpu.memory_snapshot()
    raise ValueError("rank 0's own")


def test_a_failure_after_a_handled_refusal():
    try:
        gpu.memory_snapshot()
    except NotImplementedError:
        torch.ones(2, device=GPU) + torch.ones(2)
