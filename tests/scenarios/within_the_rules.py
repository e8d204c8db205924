"""Correct tests that come close to a rule. All must pass at the level "all", on two ranks."""

import asyncio
import concurrent.futures
import multiprocessing.pool
import queue
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


@pytest.fixture
def x(world):
    return torch.ones(4, 4, device=world.device)


def test_the_rest_of_a_buffer_is_free(x):
    work = dist.all_reduce(x[1], async_op=True)
    x[0].add_(1), x[2:].mul_(3), x[::2].sum(), x[torch.tensor([0, 3])].sum()
    x[1].view(2, 2).t(), torch.zeros_like(x[1]), x[1].new_ones(2), x[1].shape, x[1].detach()
    work.wait()
    assert x[:, 0].tolist() == [2, 2, 3, 3]


def test_an_input_may_be_read(x):
    whole = x.new_empty(8, 4)
    works = [dist.all_gather(list(whole.chunk(2)), x, async_op=True)]
    works += [dist.broadcast(y := x + 1, 0, async_op=True)]
    assert x.sum() == 16
    assert dist.get_rank() or y.sum() == 32
    for work in works:
        work.wait()


def test_polling_counts_as_waiting(x):
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert x.sum() == 32


@pytest.mark.parametrize(
    "finish",
    [
        lambda future: future.wait(),
        lambda future: future.then(lambda done: done.value()[0].mul_(1)).wait(),
        lambda future: torch.futures.wait_all([future]),
    ],
    ids=["wait", "then", "wait_all"],
)
def test_futures_count_too(x, finish):
    future = dist.all_reduce(x, async_op=True).get_future()
    finish(future)
    assert x.sum() == 32


def test_any_future_of_a_call_will_do(x):
    work = dist.all_reduce(x, async_op=True)
    futures = work.get_future(), work.get_future()
    futures[0].wait()
    assert x.sum() == 32


@pytest.mark.parametrize("attach", ["then", "add_done_callback"])
def test_a_callback_may_give_the_signal(world, attach):
    """Only on the CPU: on a device a callback runs at once."""
    x, done = torch.ones(4, 4), threading.Event()
    work = dist.all_reduce(x, group=dist.new_group(backend="gloo"), async_op=True)
    getattr(work.get_future(), attach)(lambda _: done.set())
    done.wait()
    assert x.sum() == 32


def test_fsdp_may_shard_in_any_order(world, x):
    mesh, model = (
        world.mesh(dp=-1),
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(world.device),
    )
    if world.rank:
        fully_shard(nn.Linear(4, 4).to(world.device), mesh=mesh)
    for layer in list(model)[:: 1 - 2 * world.rank]:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)(x).sum().backward()


def test_another_thread_may_wait(x):
    work = dist.all_reduce(x, async_op=True)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(work.wait).result()
    assert x.sum() == 32


def test_a_mode_may_come_and_go_during_a_flight(x):
    with FlopCounterMode(display=False) as counter:
        work = dist.all_reduce(x.clone(), async_op=True)
        x @ x
    x @ x
    work.wait()
    assert counter.get_total_flops() == 128
    assert torch._C._len_torch_dispatch_stack() == 0
    assert "tolist" not in vars(torch.Tensor)


def test_compiled_code_stays_compiled_during_a_flight(x):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    work = dist.all_reduce(x.clone(), async_op=True)
    assert torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)(x).isfinite().all()
    work.wait()
    assert len(graphs) == 1


def test_compiled_collectives(world, x):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        dist.all_reduce(x := x + 1)
        return functional.all_reduce(x, "sum", dist.group.WORLD) * 2

    assert step(x).eq(16).all()


def test_a_functional_result_may_be_dropped(x):
    functional.all_reduce(x, "sum", dist.group.WORLD)


def averaging_hook(_, bucket):
    return dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future().then(first_value)


def first_value(future):
    return future.value()[0]


KEPT = []


def keeping_hook(_, bucket):
    KEPT.append(averaging_hook(None, bucket))
    return KEPT[-1]


HOOKS = {
    "keeping": keeping_hook,
    "none": None,
    "own": averaging_hook,
    "fp16": default_hooks.fp16_compress_hook,
    "power_sgd": powerSGD_hook.powerSGD_hook,
}


@pytest.mark.parametrize("hook", HOOKS)
def test_ddp(world, x, hook):
    layers = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
    model = DistributedDataParallel(layers.to(world.device), gradient_as_bucket_view=True)
    if HOOKS[hook]:
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state if hook == "power_sgd" else None, HOOKS[hook])
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for _ in range(4):
        model(torch.randn_like(x)).square().mean().backward()
        optimizer.step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_ddp_with_uneven_inputs_and_recomputation(world, x):
    class Recomputed(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model = DistributedDataParallel(Recomputed(4, 4).to(world.device))
    with Join([model]):
        for _ in range(1 + world.rank):
            model(x).sum().backward()
    assert model.module.bias.grad is not None


def test_ranks_take_turns_to_send(world, x):
    peer, calls = 1 - world.rank, [dist.isend, dist.irecv][:: 1 - 2 * world.rank]
    for work in [call(x.clone(), peer, tag=7) for call in calls]:
        work.wait()


def test_groups_made_by_their_members_alone(world):
    dist.new_group([world.rank], backend="gloo", use_local_synchronization=True)


@pytest.mark.world(checks="default")
def test_a_marker_opts_out(x):
    dist.all_reduce(x.clone(), async_op=True)
    dist.barrier()


def through_an_event():
    event = threading.Event()
    return event.set, event.wait


def through_a_polled_event():
    def poll():
        while not event.is_set():
            time.sleep(0.001)

    event = threading.Event()
    return event.set, poll


def through_a_condition():
    condition, flags = threading.Condition(), []

    def give():
        with condition:
            flags.append(True)
            condition.notify_all()

    def take():
        with condition:
            while not flags:
                condition.wait()

    return give, take


def through(make, give, take):
    medium = make()
    return lambda: give(medium), lambda: take(medium)


HAND_OVERS = {
    "event": through_an_event,
    "polled_event": through_a_polled_event,
    "condition": through_a_condition,
    "queue": lambda: through(queue.Queue, lambda q: q.put(1), lambda q: q.get()),
    "simple_queue": lambda: through(queue.SimpleQueue, lambda q: q.put(1), lambda q: q.get()),
    "lifo": lambda: through(queue.LifoQueue, lambda q: q.put(1), lambda q: q.get()),
    "semaphore": lambda: through(
        lambda: threading.Semaphore(0), lambda s: s.release(), lambda s: s.acquire()
    ),
    "barrier": lambda: through(lambda: threading.Barrier(2), *[lambda b: b.wait()] * 2),
    "future": lambda: through(
        concurrent.futures.Future, lambda f: f.set_result(1), lambda f: concurrent.futures.wait([f])
    ),
    "torch_future": lambda: through(
        torch.futures.Future, lambda f: f.set_result(1), lambda f: f.wait()
    ),
}


@pytest.fixture(scope="module")
def meet(world):
    group = dist.new_group(backend="gloo")
    return lambda: dist.barrier(group)


@pytest.mark.parametrize("late", [0, 0.05])
@pytest.mark.parametrize("way", HAND_OVERS)
def test_threads_hand_over(meet, way, late):
    (go, start), (finish, resume) = HAND_OVERS[way](), HAND_OVERS[way]()
    thread = threading.Thread(target=lambda: (time.sleep(late), start(), meet(), finish()))
    thread.start()
    meet(), go(), time.sleep(2 * late), resume(), meet()
    thread.join()


def test_pools_hand_over(meet):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            meet(), pool.submit(meet).result()
    with multiprocessing.pool.ThreadPool(2) as pool:
        for _ in range(3):
            meet(), pool.apply(meet)
    meet(), asyncio.run(asyncio.to_thread(meet)), meet()
