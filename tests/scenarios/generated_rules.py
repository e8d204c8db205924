"""Runs the programs in programs.json: for each of three ranks, a list of steps."""

import json
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PROGRAMS = json.loads(Path(__file__).with_name("programs.json").read_text())


@pytest.fixture(scope="session")
def groups(world):
    return {"all": None, "low": dist.new_group([0, 1]), "high": dist.new_group([1, 2])}


def tensor_for(step):
    x = torch.ones(step["shape"], dtype=getattr(torch, step["dtype"]))
    return x.t().contiguous().t() if step.get("strided") else x


def start(step, groups):
    """The call's tensor and its works."""
    x, group = tensor_for(step), groups[step["group"]]
    match step["call"]:
        case "all_reduce":
            return x, [dist.all_reduce(x, group=group, async_op=True)]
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


@pytest.mark.world(3)
@pytest.mark.parametrize("seed", PROGRAMS)
def test_program(world, groups, seed):
    pending, done, dropped = {}, [torch.ones(1)], []
    for step in PROGRAMS[seed][world.rank]:
        match step:
            case {"wait": name}:
                x, works = pending.pop(name)
                for work in works:
                    work.wait()
                done.append(x)
            case {"forget": name}:
                dropped.append(pending.pop(name))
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
    for group in groups.values():
        if group is not dist.GroupMember.NON_GROUP_MEMBER:
            dist.barrier(group)
