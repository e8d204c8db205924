"""Runs the programs in programs.json: for each of three ranks, a list of steps."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PROGRAMS = json.loads(Path(__file__).with_name("programs.json").read_text())


@pytest.fixture(scope="session")
def groups(world):
    members = {"low": [0, 1], "high": [1, 2], "spare": None}
    return {"all": None} | {name: dist.new_group(ranks) for name, ranks in members.items()}


def tensor_for(step):
    x = torch.ones(step["shape"], dtype=getattr(torch, step["dtype"]))
    return x.t().contiguous().t() if step.get("strided") else x


def start(step, groups):
    """The call's tensor and its works."""
    x, group = tensor_for(step), groups[step["group"]]
    match step["call"]:
        case "all_reduce":
            return x, [
                dist.all_reduce(x, getattr(dist.ReduceOp, step.get("op", "SUM")), group, True)
            ]
        case "broadcast":
            return x, [dist.broadcast(x, step["root"], group, True)]
        case "all_to_all":
            sent, x = x.new_ones(sum(step["sends"])), x.new_ones(sum(step["expects"]))
            return x, [dist.all_to_all_single(x, sent, step["expects"], step["sends"], group, True)]
        case "ring":
            calls = [
                (dist.isend, x.clone(), (dist.get_rank() + 1) % 3),
                (dist.irecv, x, (dist.get_rank() - 1) % 3),
            ]
            if step.get("ungrouped"):
                return x, [call(tensor, peer) for call, tensor, peer in calls]
            return x, dist.batch_isend_irecv([dist.P2POp(*call) for call in calls])
    return x, [getattr(dist, step["call"])(x, step["peer"], group, step["tag"])]


def marked(seed):
    ending, last = PROGRAMS[seed]["ending"], PROGRAMS[seed]["last"]
    marks = [pytest.mark.world(3, may_die=[last] * (ending in ("exit", "kill")))]
    marks += [pytest.mark.xfail(raises=KeyError)] * (ending == "named_xfail")
    return pytest.param(seed, marks=marks)


ENDINGS = {
    "return": lambda: None,
    "skip": pytest.skip,
    "xfail": pytest.xfail,
    "named_xfail": lambda: {}["planted"],
    "exit": lambda: os._exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "raise": lambda: int("planted"),
    "hang": dist.barrier,
}


@pytest.mark.parametrize("seed", list(map(marked, PROGRAMS)))
def test_program(world, groups, dist_tmp_path, seed):
    pending, done, dropped = {}, [torch.ones(1)], []
    for step in PROGRAMS[seed]["steps"][world.rank]:
        match step:
            case {"wait": name}:
                x, works = pending.pop(name)
                for work in works:
                    work.wait()
                done.append(x)
            case {"forget": name}:
                dropped.append(pending.pop(name))
            case {"read": name}:
                pending[name][0].sum()
            case {"touch": None}:
                done[-1].zero_()
            case {"touch": name}:
                pending[name][0].zero_()
            case {"thread": is_joined}:
                thread = threading.Thread(target=dist.barrier)
                thread.start()
                is_joined and thread.join()
                dist.barrier()
                thread.join()
            case {"name": name}:
                pending[name] = start(step, groups)
    # Through a file, since a peer's last call could still be under way when its own has ended.
    store = dist.FileStore(str(dist_tmp_path / "store"))
    store.set(str(world.rank), "done")
    if world.rank == PROGRAMS[seed]["last"]:
        store.wait(["0", "1", "2"])
        ENDINGS[PROGRAMS[seed]["ending"]]()
