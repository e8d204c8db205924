"""A training script with no word of the plugin. Its argument names what its ranks do."""

import contextlib
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def correct(rank):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()


def deadlock(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(2))  # waits
    else:
        dist.recv(torch.ones(2), 0)  # waits


def race(rank):
    total = torch.ones(2)
    work = dist.all_reduce(total, async_op=True)  # at fault
    total.sum()  # at fault
    work.wait()


def other_format(rank):
    if rank == 0:
        dist.send(torch.ones(2), 1)  # at fault
    else:
        dist.recv(torch.ones(2, dtype=torch.int32), 0)  # at fault


def other_format_among_many(rank):
    """Goes on until it is told to stop."""
    for step in range(10**7):
        stop = torch.tensor(os.path.exists("stop"))
        dist.broadcast(stop, 0)
        if step == 1500:
            other_format(rank)
        if stop:
            return


def never_waited(rank):
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True)  # at fault
    while total.numpy()[0] == 1:
        time.sleep(0.01)
    # Neither may end before both have the result, and a barrier would count as the wait.
    for transfer in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
        transfer(torch.ones(1), 1 - rank)


def unmatched(rank):
    if rank == 0:
        dist.isend(torch.ones(1), 1)  # at fault
    dist.barrier()


def unmatched_after_a_caught_exit(rank):
    with contextlib.suppress(SystemExit):
        sys.exit(2)
    unmatched(rank)


def unmatched_until_it_is_stopped(rank):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    unmatched(rank)
    Path(f"asleep{rank}").touch()
    time.sleep(600)


def old_request(rank):
    work = dist.irecv(torch.ones(1), 1) if rank == 0 else None
    for _ in range(1100):
        dist.broadcast(torch.ones(1), 0)
    work.wait() if work else dist.barrier()  # waits


def second_world(rank):
    """Its ranks are numbered the other way round."""
    store = dist.FileStore("second", 2)
    group, _ = dist.distributed_c10d._new_process_group_helper(
        2, 1 - rank, [], "gloo", store, "second", timeout=timedelta(minutes=20)
    )
    dist.distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    (group.send if rank else group.recv)([torch.ones(1)], rank, 0).wait()
    correct(rank)


def fails_before_its_wait(rank):
    if rank == 0:
        dist.isend(torch.ones(1), 1)
    dist.barrier()
    sys.exit(0 if rank else 3)


def skips_a_call(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(1))  # waits


def other_size(rank):
    dist.all_reduce(torch.ones(100 * (rank + 1)))  # at fault


def times_out(rank):
    group = dist.new_group(timeout=timedelta(seconds=3))
    try:
        dist.recv(torch.ones(1), 1 - rank, group)
    except RuntimeError:
        return
    sys.exit("the wait did not time out")


def slow_peer(rank):
    time.sleep(2 * rank)
    correct(rank)


def sleeps(rank):
    Path(f"asleep{rank}").touch()
    if rank:
        time.sleep(600)
    dist.barrier()  # waits


def dies_the_first_time(rank):
    if rank and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    correct(rank)


def bad_call(rank):
    assert "pytest" not in sys.modules
    print("read", sys.stdin.read())
    dist.all_gather([torch.ones(1)], torch.ones(2))


def counts_interrupts(rank):
    signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
    print("ready", flush=True)
    while not os.path.exists("stop"):
        time.sleep(0.01)
    sys.exit(7)


def outlives(rank):
    Path(f"begun{rank}").touch()
    while not os.path.exists("stop"):
        time.sleep(0.01)
    for _ in range(1500):
        correct(rank)
    Path(f"done{rank}").touch()


def on_devices(rank):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
    model(torch.ones(2, device="cuda")).sum().backward()
    print(f"bias {model.module.bias.grad.tolist()} on {torch.cuda.current_device()}")


def faults_on_devices(rank):
    torch.cuda.set_device(rank)
    data = torch.ones(2, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        data.add_(1)  # at fault
    torch.ones(1, device="cuda:0")  # at fault
    torch.cuda.synchronize()
    if rank == 0:
        dist.all_reduce(data)  # waits
    else:
        dist.recv(data, 0)  # waits
    data.tolist()


def work(rank, store, name, size=2):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    # Or a rank that ends at once may close the group while gloo still connects the other.
    dist.barrier()
    globals()[name](rank)


def under_a_launcher(name):
    dist.init_process_group("nccl" if name.endswith("on_devices") else "gloo")
    if dist.get_backend() == "gloo":
        dist.barrier()
    globals()[name](dist.get_rank())
    dist.destroy_process_group()


if __name__ == "__main__":
    under_a_launcher(sys.argv[1])
