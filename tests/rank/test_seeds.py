"""Ranks draw their own numbers, the same in every run, unless the user has seeded."""

import json
import random

import numpy
import pytest
import torch

from pytest_distparallel.rank import seeds

DRAWS = {"random": random.random, "numpy": numpy.random.rand, "torch": lambda: torch.rand(1)}
SEEDS = {"random": random.seed, "numpy": numpy.random.seed, "torch": torch.manual_seed}
RECORDS = """
    import json, random, numpy, pytest, torch

    def record(world, name):
        drawn = [random.random(), numpy.random.rand(), torch.rand(1).item()]
        drawn.append(torch.rand(1, device=world.device).item())
        with open(f"{name}{world.rank}.json", "w") as file:
            json.dump(drawn, file)

    @pytest.fixture(scope="module")
    def seeded():
        random.seed(1), numpy.random.seed(1), torch.manual_seed(1)

    def test_first(world): record(world, "first")
    def test_seeded(world, seeded): record(world, "seeded")
    def test_last(world): record(world, "last")
"""


def drawn(project, name):
    return [json.loads((project.folder / f"{name}{rank}.json").read_text()) for rank in (0, 1)]


def agreement(project, name):
    return [first == second for first, second in zip(*drawn(project, name), strict=True)]


@pytest.mark.parametrize("name", DRAWS)
def test_what_was_done_to_a_generator_is_told(name):
    seeds.seed(5, seeds.ON_THE_CPU)
    origin, untouched = seeds.Origin.now(), dict.fromkeys(DRAWS, "untouched")
    assert origin.uses() == untouched
    for _ in range(1000):
        DRAWS[name]()
    assert origin.uses() == untouched | {name: "drawn"}
    SEEDS[name](6)
    DRAWS[name]()
    assert origin.uses() == untouched | {name: "seeded"}


def test_ranks_differ_repeatably_whatever_came_before(project, two_ranks):
    project.write(test_it=RECORDS)
    assert project.run(*two_ranks).status == 0
    assert agreement(project, "first") == [False] * 4
    assert agreement(project, "seeded") == [True] * 4
    assert drawn(project, "last") == (before := drawn(project, "first"))
    assert project.run(*two_ranks, "-k", "test_last").status == 0
    assert drawn(project, "last") == before


@pytest.mark.parametrize(
    ("at_import", "alike"),
    [
        ("torch.manual_seed(2**63 + 1)", [False, False, True, True]),
        ("random.seed(0); random.random(); numpy.random.seed(0)", [True, True, False, False]),
    ],
)
def test_a_seed_at_import_holds_for_its_own_generator(project, two_ranks, at_import, alike):
    project.write(test_it=f"{RECORDS}\n    {at_import}")
    run = project.run(*two_ranks, "-k", "test_first")
    assert "start method fork," in run.output
    assert agreement(project, "first") == alike


def test_a_seed_at_import_holds_in_a_variation(project):
    project.write(test_it=f"{RECORDS}\n    torch.manual_seed(0)")
    project.run("--dist-device=cpu", "--dist-world-size=2", "--dist-vary=1", "-k", "test_first")
    assert agreement(project, "first") == [False, False, True, True]


def test_pytest_randomlys_seed_differs_by_rank_and_repeats(project):
    project.write(test_it=RECORDS)
    runs = []
    for seed in (1, 1, 2):
        options = ["-p", "randomly", f"--randomly-seed={seed}", "-k", "test_first"]
        assert project.run("--dist-device=cpu", "--dist-world-size=2", *options).status == 0
        assert agreement(project, "first") == [False] * 4
        runs.append(drawn(project, "first"))
    assert runs[0] == runs[1] != runs[2]
