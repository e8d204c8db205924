"""What the simulated device models. For two ranks."""

import copy
import multiprocessing
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

MODELS = {
    "convolution": (lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2))),
    "lstm": lambda: nn.LSTM(8, 5, num_layers=2),
    "gru": lambda: nn.GRU(8, 5, bidirectional=True),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
}


def train(model, x):
    optimizer = torch.optim.AdamW(model.parameters(), eps=0.1)
    for _ in range(2):
        output = model(x)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return list(model.parameters())


@pytest.fixture
def held_back(world, dist_tmp_path):
    """An all-reduce that rank 1 joins only once rank 0 has called the function returned."""
    x, board = torch.ones(2, device=world.device), dist.FileStore(str(dist_tmp_path / "board"))

    def start(**options):
        if world.rank == 1:
            board.wait(["go"])
        return x, dist.all_reduce(x, **options), lambda: board.set("go", "")

    return start


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_training_matches_the_cpu(world, held_back, name, queued):
    model, x = MODELS[name](), torch.randn(2, 3, 8)
    moved, on_device = copy.deepcopy(model).to(world.device), x.to(world.device)
    if queued:
        # Any kernel that blocked the host here would deadlock.
        ones, _, release = held_back()
        on_device = on_device * ones[0] / world.size
    trained = train(moved, on_device)
    if queued:
        release()
    torch.testing.assert_close(trained, train(model, x), check_device=False)


def test_a_wait_returns_before_the_work_ends(world, held_back):
    x, work, release = held_back(async_op=True)
    work.wait()
    scale = torch.tensor(3.0)
    later = work.get_future().then(lambda future: future.value()[0] * scale).wait()
    scale.zero_()
    pinned = later.to("cpu", non_blocking=True)
    if world.rank == 0:
        assert not work.is_completed() and not torch.accelerator.current_stream().query()
        with torch.sim.stream(torch.sim.Stream()):
            assert torch.ones(1, device=world.device).item() == 1
        with pytest.raises(dist.DistBackendError, match="timing out"):
            work.wait(timedelta(milliseconds=1))
    release()
    torch.sim.synchronize()
    assert work.is_completed() and pinned.is_pinned()
    assert (x.tolist(), pinned.tolist()) == ([2, 2], [6, 6])


def test_queued_work_keeps_freed_memory_alive(world, held_back):
    x, _, release = held_back()
    weights = torch.full((2,), 5.0, device=world.device)
    product = x * weights
    weights.untyped_storage().resize_(0)
    x.resize_(1000)
    release()
    assert (product.tolist(), x[:2].tolist()) == ([10, 10], [2, 2])
    with pytest.raises(RuntimeError, match="illegal memory access"):
        weights + 1


def test_an_assert_in_a_queued_kernel_is_raised_later(world, held_back):
    x, _, release = held_back()
    if world.rank == 1:
        return
    picked = x[x.long() * 9]
    release()
    with pytest.raises(RuntimeError, match="device-side assert triggered in aten::index") as raised:
        picked.cpu()
    assert "SIM_LAUNCH_GRACE_MS" in str(raised.value)
    pytest.xfail("the device is lost, as it should be")


def test_sampling_from_nans_is_an_assert(world):
    x = torch.full((3,), torch.nan, device=world.device)
    for call in (lambda: x.multinomial(1), x.cpu):
        with pytest.raises(RuntimeError, match="device-side assert triggered in aten::multinomial"):
            call()
    pytest.xfail("the device is lost, as it should be")


def test_kernels_that_refuse_zeros_are_queued_too(world, held_back):
    x, _, release = held_back()
    two, seven = x[0].long(), torch.full((), 7, device=world.device)
    results = [seven // two, seven % two, seven.fmod(two), seven.div(two, rounding_mode="trunc")]
    results += [seven.clone().remainder_(two), x[:1].multinomial(1)[0]]
    release()
    assert torch.stack(results).tolist() == [3, 1, 1, 3, 1, 0]


def test_an_error_in_shapes_is_not_lasting(world):
    x = torch.ones(2, 3, device=world.device)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x
    assert x.sum() == 6


def test_an_error_of_linalg_is_not_lasting(world):
    x = torch.full((3, 3), torch.nan, device=world.device)
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.svd(x)
    assert x.isnan().all()


def test_what_cuda_refuses_in_every_form(world):
    x, counts = torch.ones(2, device=world.device), torch.ones(2, 2, device=world.device).long()
    for call in (lambda: counts @ counts[0], lambda: counts.clone().addmm_(counts, counts)):
        with pytest.raises(NotImplementedError, match="Long"):
            call()
    for call in (lambda index: x.index_select(0, index), lambda index: F.cross_entropy(x, index)):
        with pytest.raises(RuntimeError, match="same device"):
            call(torch.tensor(1))
    with pytest.raises(RuntimeError, match="same device"):
        x.clamp(max=torch.tensor(0.0))
    for norm, size in ((F.layer_norm, (2,)), (F.group_norm, 1)):
        for name in ("weight", "bias"):
            with pytest.raises(RuntimeError, match="expected scalar type BFloat16"):
                norm(x.expand(2, 2, 2).bfloat16(), size, **{name: x})
    assert torch.zeros(2).fill_(x[0]).tolist() == [1, 1]
    torch.accelerator.empty_host_cache()


def test_synchronized_batch_norm_matches_one_over_the_whole_batch(world):
    torch.manual_seed(0)
    whole, x = nn.BatchNorm1d(3), torch.randn(5, 3, 4, requires_grad=True)
    nn.init.normal_(whole.weight)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).to(world.device)
    own = x.detach().chunk(2)[world.rank].to(world.device).requires_grad_()
    whole(x).sin().sum().backward()
    synced(own).sin().sum().backward()
    for parameter in synced.parameters():
        dist.all_reduce(parameter.grad)
    found, wanted = ([*m.buffers(), m.weight.grad, m.bias.grad] for m in (synced, whole))
    wanted.append(x.grad.chunk(2)[world.rank])
    torch.testing.assert_close([*found, own.grad], wanted, check_device=False)


@torch.no_grad()
def test_an_encoder_evaluates_with_padding(world):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(1, 3, 8)
    padding, wanted = torch.tensor([[False, False, True]], device=world.device), model(x[:, :2])
    found = model.to(world.device)(x.to(world.device), src_key_padding_mask=padding)
    torch.testing.assert_close(found[:, :2].cpu(), wanted)


@pytest.mark.parametrize("backend", ["cpu:gloo,sim:{}", "sim:{},cpu:gloo"])
@pytest.mark.world(init_process_group=False)
def test_a_group_with_gloo_beside_simccl_splits(world, backend):
    dist.init_process_group(backend.format(world.backend), device_id=world.device)
    for _ in range(5):
        group = dist.split_group(split_ranks=[[0, 1]])
        for x in (torch.ones(1), torch.ones(1, device=world.device)):
            dist.all_reduce(x, group=group)
            assert x.item() == 2


@pytest.mark.parametrize("started_by", ["init_process_group", "init_device_mesh"])
@pytest.mark.world(init_process_group=False)
def test_ddp_trains_in_a_group_whose_backend_was_not_named(world, started_by):
    if started_by == "init_process_group":
        dist.init_process_group()
    else:
        dist.init_device_mesh("sim", (2,))
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(world.device))
    model(torch.full((1,), 2.0 * world.rank, device=world.device)).backward()
    assert model.module.weight.grad.item() == 1


@pytest.mark.world(init_process_group=False)
def test_groups_are_made_under_torchs_debug_wrapper(world):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group(world.backend, device_id=world.device)
    x = torch.ones(1, device=world.device)
    dist.all_reduce(x, group=dist.new_group())
    assert x.item() == 2


def test_eight_devices_that_do_not_mix(world):
    assert torch.accelerator.device_count() == 8
    assert dist.group.WORLD.bound_device_id == world.device == torch.device("sim", world.rank)
    here, there = torch.ones(1, device=world.device), torch.ones(1, device="sim:7")
    with pytest.raises(RuntimeError, match="same device"):
        here + there
    assert here + there.to(world.device) == 2
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="sim:8")


def test_each_device_has_its_own_generator(world):
    torch.manual_seed(3)
    on_cpu = torch.get_rng_state()
    first, second = (torch.rand(4, device="sim:6").tolist() for _ in range(2))
    assert first != second
    assert torch.rand(4, device="sim:7").tolist() == first
    assert F.dropout(torch.ones(64, device="sim:7"), 0.5).unique().tolist() == [0, 2]
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_each_device_counts_its_own_memory(world):
    torch.sim.reset_peak_memory_stats(5)
    elsewhere = torch.sim.memory_allocated(4)
    x = torch.empty(1000, device="sim:5")
    assert (x + x).sum().numel() == 1
    assert torch.accelerator.memory_allocated(5) == 4096
    assert torch.sim.max_memory_allocated("sim:5") == 2 * 4096 + 512
    assert torch.sim.memory_allocated(4) == elsewhere


def test_events_measure_time(world):
    start, end = (torch.sim.Event(enable_timing=True) for _ in range(2))
    start.record()
    time.sleep(0.01)
    end.record()
    assert start.elapsed_time(end) >= 10


def test_streams_and_events_are_instances_of_the_modules_classes(world):
    stream, event = torch.sim.current_stream(), torch.sim.Event()
    assert isinstance(stream, torch.sim.Stream) and isinstance(event, torch.sim.Event | None)
    assert not isinstance(event, torch.sim.Stream)
    assert not isinstance(torch.Stream("cpu"), torch.sim.Stream)


def test_autocast_has_cudas_policies(world):
    x = torch.ones(2, 2, device=world.device)
    with torch.autocast("sim", torch.bfloat16):
        product = x @ x
        results = product, product.softmax(0), product.exp(), product.addcmul(x, x), product.relu()
    low, full = torch.bfloat16, torch.float32
    assert [result.dtype for result in results] == [low, full, full, full, low]


def test_moving_a_module_keeps_weights_tied(world):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    model.to(world.device)
    assert model[1].weight is model[0].weight


def test_tensors_are_saved_copied_and_compiled(world, tmp_path):
    x = torch.arange(6.0, device=world.device).view(2, 3).T
    torch.save(x, tmp_path / "x.pt")
    compiled = torch.compile(lambda t: t * 2 / 2, backend="aot_eager")
    for other in (torch.load(tmp_path / "x.pt"), copy.deepcopy(x), compiled(x)):
        torch.testing.assert_close(other, x)
    z = torch.complex(x, x)
    assert torch.equal((z.conj() * z).cpu(), z.cpu().conj() * z.cpu())


def test_a_forked_child_cannot_use_the_device(world, capfd):
    child = multiprocessing.get_context("fork").Process(target=torch.ones(1).to, args=["sim"])
    child.start()
    child.join()
    assert "Cannot re-initialize sim in forked subprocess" in capfd.readouterr().err


@pytest.mark.world(init_process_group=False)
def test_two_ranks_on_one_device_are_refused(world):
    """A group that is bound to a device connects as it is made."""
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.init_process_group(world.backend, device_id=torch.device("sim:0"))
    pytest.xfail("the device is lost, as it should be")


def test_attention_with_shared_heads_trains_on_dtensors(world):
    torch.manual_seed(0)
    given = [torch.randn(1, heads, 8, 8, dtype=torch.bfloat16) for heads in (4, 2, 2)]
    whole = [x.to(world.device).requires_grad_() for x in given]
    parts = [distribute_tensor(x, world.mesh(tp=-1), [Shard(1)]).requires_grad_() for x in given]
    for inputs in (whole, parts):
        F.scaled_dot_product_attention(*inputs, enable_gqa=True).sum().backward()
    torch.testing.assert_close(parts[1].grad.full_tensor(), whole[1].grad)


@pytest.mark.world(isolate=True)
def test_a_queued_kernel_keeps_to_the_ranks_thread_count(world):
    """BLAS splits this product's sums if it has more threads."""
    a, b = torch.randn(96, 7), torch.randn(96, 20)
    left, right, token = (each.to(world.device) for each in (a, b, torch.ones(1)))
    at_once, gate = left.t() @ right, dist.new_group(backend="gloo")
    if world.rank:
        dist.barrier(gate)
    dist.all_reduce(token)
    queued = left.t() @ right
    if not world.rank:
        dist.barrier(gate)
    assert torch.equal(queued, at_once)
