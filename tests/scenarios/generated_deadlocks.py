"""Runs the programs in programs.json: training steps over a mesh, with a fault on one rank."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PROGRAMS = json.loads(Path(__file__).with_name("programs.json").read_text())


def layer(x, mesh):
    dist.all_reduce(x, group=mesh.get_group("tp"))


def receive(x, mesh, step):
    if 0 <= (stage := mesh.get_local_rank("pp") - step) < mesh["pp"].size():
        dist.recv(x, group=mesh.get_group("pp"), group_src=stage)


def send(x, mesh, step):
    if 0 <= (stage := mesh.get_local_rank("pp") + step) < mesh["pp"].size():
        dist.send(x, group=mesh.get_group("pp"), group_dst=stage)


def steps_of(x, mesh):
    for step in (1, -1):
        yield lambda step=step: receive(x, mesh, step)
        yield lambda: layer(x, mesh)
        yield lambda step=step: send(x, mesh, step)
    yield lambda: dist.all_reduce(x, group=mesh.get_group("dp"))
    yield lambda: dist.broadcast(x, group=mesh.get_group("pp"), group_src=0)


def marked(seed):
    return pytest.param(seed, marks=pytest.mark.world(math.prod(PROGRAMS[seed]["mesh"].values())))


@pytest.mark.parametrize("seed", list(map(marked, PROGRAMS)))
def test_program(world, seed):
    program, x = PROGRAMS[seed], torch.zeros(4)
    mesh = world.mesh(**program["mesh"])
    for place, step in enumerate([*steps_of(x, mesh)] * 3):
        fault = program["fault"] if [world.rank, place] == program["at"] else None
        if fault == "return":
            return
        if fault in ("stray", "instead"):
            dist.all_reduce(x, group=mesh.get_group(program["group"]))
        if fault == "barrier":
            dist.barrier(mesh.get_group(program["group"]))
        if fault not in ("omit", "instead"):
            step()
