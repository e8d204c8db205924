"""Runs the programs in programs.json: for each rank, a list of steps."""

import ctypes
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PROGRAMS = json.loads(Path(__file__).with_name("programs.json").read_text())


@pytest.fixture(scope="session")
def groups(world):
    return {"all": None, "low": dist.new_group([0, 1]), "high": dist.new_group([1, 2])}


@pytest.mark.world(3)
@pytest.mark.parametrize("seed", PROGRAMS)
def test_program(world, groups, seed):
    posted = []
    for step, *arguments in PROGRAMS[seed][world.rank]:
        match step, arguments:
            case "all_reduce", [group, size]:
                dist.all_reduce(torch.ones(size), group=groups[group])
            case "barrier", [group]:
                dist.barrier(groups[group])
            case "send" | "recv", [peer]:
                getattr(dist, step)(torch.ones(2), peer)
            case "isend" | "irecv", [peer]:
                posted.append(getattr(dist, step)(torch.ones(2), peer))
            case "wait", []:
                while posted:
                    posted.pop(0).wait()
            case "skip", []:
                pytest.skip("planted")
            case "raise", []:
                raise ValueError("planted")
            case "exit", []:
                os._exit(0)
            case "segfault", []:
                ctypes.string_at(0)
