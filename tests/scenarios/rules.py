"""Each test breaks one rule of communication, and has a twin that keeps it. For two ranks."""

import concurrent.futures
import contextlib
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "twin"])
# The plugin does not hear of a look through this.
STOCK_IS_COMPLETED = dist.Work.is_completed


@pytest.fixture
def ones(world):
    return lambda *shape, **options: torch.ones(*shape, device=world.device, **options)


def test_format(world, ones, faulty):
    if world.rank == 0:
        dist.send(ones(4, dtype=torch.bfloat16), 1)  # at fault
    else:
        x = ones(4, dtype=torch.float16) if faulty else ones(8, dtype=torch.uint8)
        dist.recv(x, 0)  # at fault


def test_format_after_many_calls(world, ones, faulty):
    for step in range(1100):
        x = ones(1, dtype=torch.int32 if faulty and step == world.rank == 1 else torch.float32)
        dist.recv(x, 0) if world.rank else dist.send(x, 1)  # at fault


def test_all_to_all_format(world, ones, faulty):
    x = ones(2, dtype=torch.float16 if faulty and world.rank else torch.bfloat16)
    dist.all_to_all_single(torch.empty_like(x), x)  # at fault


def test_splits(world, ones, faulty):
    expected = [2, 2 + (faulty and world.rank == 0)]
    dist.all_to_all_single(ones(sum(expected)), ones(4), expected, [2, 2])  # at fault


def test_members(world, faulty):
    for members in [[1 - world.rank]] if faulty else [[0], [1]]:
        dist.new_group(members, backend="gloo")  # at fault


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x, chosen):
        return self.layers[chosen](x)


def test_fsdp(world, ones, faulty):
    model = Layers().to(world.device)
    for module in (*model.layers, model):
        fully_shard(module, mesh=world.mesh(dp=-1))
    model(ones(4), chosen=world.rank * faulty)


def test_fsdp_with_no_root(world, ones, faulty):
    model = Layers().to(world.device)
    for module in model.layers:
        fully_shard(module, mesh=world.mesh(dp=-1))
    model(ones(4), chosen=world.rank * faulty)


def test_fsdp_with_two_models(world, ones, faulty):
    teacher, student = Layers().to(world.device), Layers().to(world.device)
    for module in (*teacher.layers, teacher, *student.layers, student):
        fully_shard(module, mesh=world.mesh(dp=-1))  # at fault
    (student if faulty and world.rank else teacher)(ones(4), chosen=0)


def test_fsdp_in_a_plain_loop(world, ones, faulty):
    layers = Layers().to(world.device).layers
    for layer in layers:
        fully_shard(layer, mesh=world.mesh(dp=-1))
    layers[world.rank * faulty](ones(4))


def test_fsdp_unsharded_by_hand(world, faulty):
    model = Layers().to(world.device)
    for module in (*model.layers, model):
        fully_shard(module, mesh=world.mesh(dp=-1))
    model.layers[world.rank * faulty].unshard()


def test_after_an_error_on_every_rank(world, ones, faulty):
    with pytest.raises((RuntimeError, ValueError)):
        dist.all_reduce(ones(2), dist.ReduceOp.BAND)
    dist.all_reduce(ones(2, dtype=torch.int32 if faulty and world.rank else None))  # at fault


def test_after_an_error_on_one_rank(world, faulty):
    groups = [dist.new_group(backend="gloo") for _ in range(2)]
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.irecv(torch.ones(1), 1, groups[0]).wait(timedelta(milliseconds=10))
    x = torch.ones(2, dtype=torch.int32 if faulty and world.rank else None)
    dist.all_reduce(x, group=groups[1])  # at fault


@contextlib.contextmanager
def in_flight(work, faulty):
    """The block runs before the wait, or after it."""
    if not faulty:
        work.wait()
    yield
    if faulty:
        work.wait()


def test_read(world, ones, faulty):
    x = ones(4)
    work = dist.all_reduce(x, async_op=True)  # at fault
    time.sleep(0.05)
    with in_flight(work, faulty):
        x.sum()  # at fault


def test_read_as_a_list(world, ones, faulty):
    x = ones(4)
    with in_flight(dist.all_reduce(x, async_op=True), faulty):  # at fault
        x.tolist()  # at fault


def test_read_through_an_earlier_view(world, ones, faulty):
    x = ones(4, 4)
    column = x[:, 1]
    with in_flight(dist.all_reduce(x[2], async_op=True), faulty):  # at fault
        column + 1  # at fault


def test_read_through_a_dtensor(world, ones, faulty):
    x = ones(4)
    whole = DTensor.from_local(x, world.mesh(tp=-1), [Replicate()])
    with in_flight(dist.all_reduce(x, async_op=True), faulty):  # at fault
        whole * 2  # at fault


def test_read_in_inference_mode(world, ones, faulty):
    with torch.inference_mode():
        x = ones(4)
        with in_flight(dist.all_reduce(x, async_op=True), faulty):  # at fault
            x.to(torch.int64)  # at fault


def test_read_after_inference_mode(world, ones, faulty):
    with torch.inference_mode():
        work = dist.all_reduce(x := ones(4), async_op=True)  # at fault
    with in_flight(work, faulty):
        x.sum()  # at fault


def test_read_of_a_list_of_scalars(world, ones, faulty):
    scalars = [ones(()), ones(())]
    with in_flight(dist.all_gather(scalars, ones(()), async_op=True), faulty):  # at fault
        torch.tensor(scalars)  # at fault


def test_read_before_the_future(world, ones, faulty):
    x = ones(4)
    with in_flight(dist.all_reduce(x, async_op=True).get_future(), faulty):  # at fault
        x.sum()  # at fault


def test_read_before_a_callbacks_future(world, ones, faulty):
    x = ones(4)
    future = dist.all_reduce(x, async_op=True).get_future()  # at fault
    with in_flight(future.then(lambda done: done.wait()[0].div_(2)), faulty):
        time.sleep(0.05)
        x.sum()  # at fault


def test_read_before_collected_futures(world, ones, faulty):
    x = ones(4)
    future = dist.all_reduce(x, async_op=True).get_future()  # at fault
    with in_flight(torch.futures.collect_all([future]), faulty):
        x.sum()  # at fault


def test_read_before_a_hooks_future(world, ones, faulty):
    weight, futures = ones(4, requires_grad=True), []
    weight.register_post_accumulate_grad_hook(
        lambda p: futures.append(dist.all_reduce(p.grad, async_op=True).get_future())  # at fault
    )
    (weight * 2).sum().backward()
    with in_flight(futures[0], faulty):
        weight.grad.norm()  # at fault


def test_read_later_in_the_backward_pass(world, ones, faulty):
    weight, works = ones(4, requires_grad=True), []

    class Reduce(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            works.append(dist.all_reduce(gradient := gradient * 1, async_op=True))  # at fault
            return gradient

    view = (weight * 2).view(2, 2)
    if not faulty:
        view.register_hook(lambda _: works[0].wait() and None)
    Reduce.apply(view.view(4)).sum().backward()  # at fault
    works[0].wait()


def test_changed_in_a_comm_hook(world, ones, faulty):
    def hook(_, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()  # at fault
        if faulty:
            bucket.buffer().div_(2)  # at fault
        return future.then(lambda done: done.value()[0])

    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(world.device))
    model.register_comm_hook(None, hook)
    model(ones(4)).sum().backward()


def test_read_by_another_call(world, ones, faulty):
    x, other = ones(4), dist.new_group()
    with in_flight(dist.group.WORLD.allreduce([x]), faulty):  # at fault
        dist.all_gather([ones(4), ones(4)], x, other)  # at fault


def test_read_after_the_backward_pass(world, ones, faulty):
    weight, works = ones(4, requires_grad=True), []

    def reduce(parameter):
        works.append(dist.all_reduce(parameter.grad, async_op=True))  # at fault

    weight.register_post_accumulate_grad_hook(reduce)
    (weight * 2).sum().backward()
    with in_flight(works[0], faulty):
        weight.grad.norm()  # at fault


def test_read_under_the_profiler(world, ones, faulty):
    x = ones(4)
    with torch.profiler.profile(), in_flight(dist.all_reduce(x, async_op=True), faulty):  # at fault
        x.sum()  # at fault


def test_read_under_a_mode(world, ones, faulty):
    x = ones(4, 4)
    with FlopCounterMode(display=False), in_flight(dist.all_reduce(x, async_op=True), faulty):
        x @ x  # at fault


def test_read_by_a_copy_of_a_view(world, ones, faulty):
    x = ones(8)
    with in_flight(dist.all_reduce(x[:4], async_op=True), faulty):  # at fault
        x.narrow_copy(0, 3, 2)  # at fault


def test_read_of_a_peers_part(world, ones, faulty):
    parts = list(ones(2, 4))
    with in_flight(dist.all_gather(parts, parts[world.rank], async_op=True), faulty):  # at fault
        parts[1 - world.rank].sum()  # at fault


def test_read_after_a_barrier_of_another_group(world, ones, faulty):
    x, other = ones(4), dist.new_group()
    work = dist.all_reduce(x, async_op=True)  # at fault
    dist.barrier(other if faulty else None)
    x.sum()  # at fault
    work.wait()


def test_read_after_many_calls(world, ones, faulty):
    x, other = ones(4), dist.new_group([world.rank], backend="gloo")
    with in_flight(dist.all_reduce(x, async_op=True), faulty):  # at fault
        for work in [other.allreduce([torch.ones(1)]) for _ in range(1100)]:
            work.get_future().wait()
        x.sum()  # at fault


def test_reductions_that_cancel(world, ones, faulty):
    group = dist.new_group(backend="gloo")
    for _ in range(2):
        op = dist.ReduceOp.MAX if faulty and world.rank else dist.ReduceOp.MIN
        dist.all_reduce(torch.ones(4), op, group)  # at fault


def test_changed(world, ones, faulty):
    x = ones(4)
    if world.rank:
        dist.recv(x, 0)
    else:
        with in_flight(dist.isend(x, 1), faulty):  # at fault
            x.zero_()  # at fault


def test_changed_through_numpy(world, faulty):
    x, group = torch.ones(4), dist.new_group(backend="gloo")
    array = x.numpy()
    with in_flight(dist.all_gather([x * 0, x * 0], x, group, True), faulty):  # at fault
        array[0] = 2


def test_freed(world, faulty):
    x, group = torch.ones(4), dist.new_group(backend="gloo")
    work = dist.all_gather([x * 0, x * 0], x, group, True)  # at fault
    while not STOCK_IS_COMPLETED(work):  # Or gloo would read what has been freed.
        time.sleep(0.001)
    with in_flight(work, faulty):
        x.untyped_storage().resize_(0)


def test_future_never_waited(world, ones, faulty):
    future = dist.all_reduce(ones(4), async_op=True).get_future()  # at fault
    faulty or future.wait()


def test_never_waited(world, ones, faulty):
    work = dist.all_reduce(ones(4), async_op=True)  # at fault
    faulty or work.wait()


def test_tags(world, ones, faulty):
    if world.rank == 0:
        works = [dist.isend(ones(4), 1, tag=tag) for tag in (1, 2)]  # at fault
    else:
        tags = (2, 1) if faulty else (1, 2)
        works = [dist.irecv(ones(4), 0, tag=tag) for tag in tags]  # at fault
    for work in works:
        work.wait()


def test_any_source(world, ones, faulty):
    if world.rank == 0:
        dist.send(ones(4), 1)
    else:
        dist.recv(ones(4), None if faulty else 0)  # at fault


def test_larger_receive(world, ones, faulty):
    if world.rank == 0:
        dist.send(ones(2), 1)  # at fault
    else:
        dist.recv(ones(4 if faulty else 2), 0)  # at fault


def test_ungrouped(world, ones, faulty):
    peer = 1 - world.rank
    if faulty:
        works = [dist.isend(ones(4), peer)]  # at fault
        works += [dist.irecv(ones(4), peer)]
    else:
        calls = [dist.P2POp(call, ones(4), peer) for call in (dist.isend, dist.irecv)]
        works = dist.batch_isend_irecv(calls)
    for work in works:
        work.wait()


def test_two_batches(world, ones, faulty):
    calls = [dist.P2POp(call, ones(4), 1 - world.rank) for call in (dist.isend, dist.irecv)]
    batches = [[call] for call in calls] if faulty else [calls]
    works = [work for batch in batches for work in dist.batch_isend_irecv(batch)]  # at fault
    for work in works:
        work.wait()


def test_send_across_a_collective(world, ones, faulty):
    if world.rank == 0:
        work = dist.isend(ones(4), 1)  # at fault
        dist.all_reduce(ones(1))
        work.wait()
    elif faulty:
        dist.all_reduce(ones(1))  # at fault
        dist.recv(ones(4), 0)
    else:
        dist.recv(ones(4), 0)
        dist.all_reduce(ones(1))


def test_opposite_orders(world, ones, faulty):
    groups = [None, dist.new_group()][:: -1 if faulty and world.rank else 1]
    first = dist.all_reduce(ones(4), group=groups[0], async_op=True)  # at fault
    second = dist.all_reduce(ones(4), group=groups[1], async_op=True)  # at fault
    first.wait(), second.wait()


def test_threads(world, faulty):
    group = dist.new_group(backend="gloo")
    thread = threading.Thread(target=lambda: dist.barrier(group), name="logger")  # at fault
    thread.start()
    time.sleep(0.3) if faulty else thread.join()
    dist.barrier(group)  # at fault
    thread.join()


def test_thread_that_comes_late(world, faulty):
    group = dist.new_group(backend="gloo")
    thread = threading.Timer(0, lambda: (time.sleep(0.1), dist.barrier(group)))  # at fault
    thread.start()
    faulty or thread.join()
    dist.barrier(group)  # at fault
    thread.join()


def test_tasks_that_one_worker_happens_to_get(world, faulty):
    group = dist.new_group(backend="gloo")
    with concurrent.futures.ThreadPoolExecutor(2 if faulty else 1) as pool:
        pool.submit(dist.barrier, group)  # at fault
        time.sleep(0.2)
        pool.submit(dist.barrier, group)  # at fault
    dist.barrier(group)


def test_async_save(world, dist_tmp_path, faulty):
    shared, own = (dist.new_group(backend="gloo") for _ in range(2))
    state, group = {"weight": torch.ones(4)}, shared if faulty else own
    saving = dcp.async_save(state, checkpoint_id=dist_tmp_path, process_group=group)  # at fault
    dist.barrier(shared)  # at fault
    saving.result()


def test_shapes(world, ones, faulty):
    dist.all_reduce(ones(4, 2) if faulty and world.rank else ones(2, 4))  # at fault


def test_shapes_of_a_transfer(world, ones, faulty):
    if world.rank == 0:
        dist.send(ones(2, 4), 1)  # at fault
    else:
        dist.recv(ones(4, 2) if faulty else ones(2, 4), 0)  # at fault


def test_memory_formats(world, ones, faulty):
    is_last = world.rank or not faulty
    x = ones(2, 3, 4, 5).to(memory_format=torch.channels_last) if is_last else ones(2, 3, 4, 5)
    dist.all_reduce(x)  # at fault


def test_strided(world, ones, faulty):
    x = ones(2, 4).t()
    dist.all_reduce(x if faulty else x.contiguous())  # at fault


def test_mixed_memory_formats(ones, faulty):
    x = ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(ones(4, 3, 4, 5), x if faulty else x.contiguous())  # at fault


def test_missing_dtype(world, ones, faulty):
    x = ones(4).to(torch.int16 if faulty else torch.int32)
    (dist.recv if world.rank else dist.send)(x, 1 - world.rank)  # at fault
