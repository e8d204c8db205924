"""Correct tests that come close to a rule. All must pass at the level "all", on two ranks."""

import asyncio
import concurrent.futures
import copy
import multiprocessing.pool
import queue
import threading
import time
from unittest import mock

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
        # What torch.jit.wait calls, in the releases that have it.
        lambda future: torch._C.wait(future),
    ],
    ids=["wait", "then", "wait_all", "jit"],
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
    kept = getattr(work.get_future(), attach)(lambda _: done.set())
    done.wait()
    assert x.sum() == 32
    del kept


def test_a_callback_may_complete_another_future(world):
    x, outer = torch.ones(4, 4), torch.futures.Future()
    work = dist.all_reduce(x, group=dist.new_group(backend="gloo"), async_op=True)
    kept = work.get_future().then(lambda done: outer.set_result(done.value()[0]))
    assert outer.wait().sum() == 32
    del kept


def test_a_barrier_waits_for_its_groups_collectives(x):
    dist.all_reduce(x, async_op=True)
    dist.barrier()
    assert x.sum() == 32


def test_the_last_transfer_of_a_pair_will_do(world, x):
    works = [(dist.irecv if world.rank else dist.isend)(row, 1 - world.rank) for row in x]
    works[-1].wait()
    x.mul_(2)
    for work in works[:-1]:
        work.wait()


def test_a_wait_for_a_flat_buffer_is_one_for_its_parts(x):
    for row in x:
        torch._C._distributed_c10d._register_work(row, dist.all_reduce(row, async_op=True))
    assert torch.ops._c10d_functional.wait_tensor(x).sum() == 32


def test_a_ranks_own_part_of_a_gather_may_be_read(world, x):
    own = x.chunk(2)[world.rank]
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    for start in (
        lambda: gather(x, own, async_op=True),
        lambda: dist.all_gather(list(x.chunk(2)), own, async_op=True),
    ):
        work = start()
        assert own.sum() == 8
        work.wait()


def test_views_are_not_reads(x):
    work = dist.all_reduce(x[0], async_op=True)
    copy.copy(x[0]), x[0].to("meta"), x.narrow_copy(0, 1, 3), copy.deepcopy(x[1])
    x.is_cpu and x[0].numpy()
    work.wait()


def test_parameters_and_subclasses_work_during_a_flight(world):
    class Marked(torch.Tensor):
        pass

    model = nn.Linear(4, 4).to(world.device)
    works = [dist.broadcast(p.data, 0, async_op=True) for p in model.parameters()]
    copy.deepcopy(nn.Linear(4, 4))
    made = Marked([1.0]), Marked(2), torch.ones(1).as_subclass(Marked), Marked([1.0]) + 1
    assert {type(each) for each in made} == {Marked}
    for work in works:
        work.wait()


def test_traced_functions_and_mocks_work_during_a_flight(x):
    # torch 2.16 has no TorchScript.
    trace = getattr(torch.jit, "trace", lambda function, _: function)
    traced = trace(lambda x: x * 2 + 3, torch.ones(1))
    with mock.patch.object(torch.Tensor, "tolist", lambda _: "mocked"):
        work = dist.all_reduce(x, async_op=True)
    assert traced(torch.ones(1)) == traced(torch.ones(1)) == 5
    work.wait()
    assert x[0].tolist() == [2] * 4


def test_a_checkpoint_may_stop_before_the_wait(world, x):
    def layer(x):
        work = dist.all_reduce(total := x.detach().clone(), async_op=True)
        y = x.sin()
        work.wait()
        return y + total

    checkpoint(layer, x.requires_grad_(), use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, x.cos())


def test_each_rank_may_make_a_group_of_itself(world):
    group = dist.new_group([world.rank], backend="gloo")
    dist.all_reduce(value := torch.ones(1), group=group)
    assert value == 1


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
    assert "tolist" not in vars(torch.Tensor)


def test_compiled_code_stays_compiled_during_a_flight(x):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    work = dist.all_reduce(x.clone(), async_op=True)
    compiled = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)
    assert torch.equal(compiled(x), compiled(x))
    work.wait()
    compiled(x)
    assert len(graphs) == 1


def test_a_higher_order_operator_runs_during_a_flight(x):
    work = dist.all_reduce(x.clone(), async_op=True)
    weight = torch.ones(2, requires_grad=True)
    torch.cond(torch.tensor(True), torch.sin, torch.cos, (weight,)).sum().backward()
    work.wait()
    assert torch.equal(weight.grad, weight.cos())


def test_the_profiler_sees_the_same_during_a_flight(x):
    def events():
        layer = nn.TransformerEncoderLayer(4, 2, 8)
        with torch.autograd.profiler.profile() as profile:
            (layer(torch.ones(3, 4)) + 1).prod().backward()
        return [event.name for event in profile.function_events]

    work = dist.all_reduce(x, async_op=True)
    watched = events()
    work.wait()
    assert watched == events()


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
    dist.all_reduce(x.t().contiguous().view(2, 8) if dist.get_rank() else x)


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


def through_a_polled_list():
    def poll():
        while not flags:
            time.sleep(0.001)

    flags = []
    return lambda: flags.append(True), poll


def through_a_lock():
    (lock := threading.Lock()).acquire()
    return lock.release, lock.acquire


def through(make, give, take):
    medium = make()
    return lambda: give(medium), lambda: take(medium)


HAND_OVERS = {
    "event": through_an_event,
    "polled_event": through_a_polled_event,
    "polled_list": through_a_polled_list,
    "lock": through_a_lock,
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


@pytest.mark.parametrize("way", HAND_OVERS)
def test_threads_hand_over(meet, way):
    (go, start), (finish, resume) = HAND_OVERS[way](), HAND_OVERS[way]()
    thread = threading.Thread(target=lambda: (start(), meet(), finish()))
    thread.start()
    meet(), go(), resume(), meet()
    thread.join()


def test_pools_hand_over(meet):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            meet(), pool.submit(meet).result()
    with multiprocessing.pool.ThreadPool(2) as pool:
        for _ in range(3):
            meet(), pool.apply(meet)
    meet(), asyncio.run(asyncio.to_thread(meet)), meet()


def test_an_event_loop_on_a_thread_hands_over(meet):
    async def step():
        meet()

    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    for _ in range(2):
        meet(), asyncio.run_coroutine_threadsafe(step(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join(), loop.close()
