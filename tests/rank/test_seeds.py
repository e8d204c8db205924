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


WIDER_FIXTURES = """
    import pytest, torch, torch.distributed as dist

    def is_alike(value):
        dist.all_gather_object(found := [None, None], value)
        return found[0] == found[1]

    @pytest.fixture(scope="module")
    def seed(): torch.manual_seed(0)
    @pytest.fixture(scope="module")
    def trained(): return torch.rand(1).item()
    @pytest.fixture(scope="module")
    def fresh(): return torch.rand(1).item()
    @pytest.fixture(scope="module")
    def seeded_trained(seed): return torch.rand(1).item()
    @pytest.fixture(scope="module")
    def seeded_fresh(seed): return torch.rand(1).item()

    def test_seed(world, seed): assert is_alike(torch.rand(1).item())
    def test_trained(world, trained): assert not is_alike(trained)
    def test_fresh(world, fresh): assert not is_alike(fresh)
    def test_seeded_trained(world, seeded_trained): assert is_alike(seeded_trained)
    def test_seeded_fresh(world, seeded_fresh): assert is_alike(seeded_fresh)

    def test_all_differ(world, trained, fresh, seeded_trained, seeded_fresh):
        assert len({trained, fresh, seeded_trained, seeded_fresh, torch.rand(1).item()}) == 5

    def test_the_seed_outranks_a_later_draw(world, seed, fresh):
        assert is_alike(torch.rand(1).item())

    def test_the_seed_by_name(world, request):
        request.getfixturevalue("seed")
        assert is_alike(torch.rand(1).item())

    def test_no_seed(world, trained): assert not is_alike(torch.rand(1).item())
    def test_missing_broadcast(world, trained): assert is_alike(trained)
"""


def test_wider_fixtures_draw_numbers_of_their_own(project):
    project.write(test_it=WIDER_FIXTURES)
    run = project.run("--dist-device=cpu", "--dist-world-size=2")
    assert list(run.outcomes.values()) == ["passed"] * 9 + ["failed"]
    assert "Nothing seeded torch" in run.cases["test_missing_broadcast"].text


@pytest.mark.parametrize(
    "at_import",
    [
        "numpy.random.randn(3000, 3000); draw = numpy.random.rand",
        "draw = numpy.random.default_rng().random",
        *(
            pytest.param(source, marks=pytest.mark.exhaustive)
            for source in ("draw = random.Random().random", "draw = uuid.uuid4().__str__")
        ),
    ],
)
def test_chance_at_import_is_each_ranks_own_even_with_one_hash_seed(project, at_import):
    project.write(
        test_it=f"""
            import random, uuid, numpy, torch.distributed as dist
            {at_import}

            def test_it(world):
                dist.all_gather_object(found := [None, None], draw())
                assert found[0] != found[1]
        """
    )
    assert project.run("--dist-device=cpu", "--dist-world-size=2").status == 0


def test_a_generator_of_another_kind_does_not_reach_the_next_test(project):
    project.write(
        test_it="""
            from numpy import random

            def test_swaps(world): random.set_bit_generator(random.PCG64(0))
            def test_next(world): assert isinstance(random.get_bit_generator(), random.MT19937)
        """
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=2", "-rP")
    assert run.status == 0 and "numpy's random state cannot be put back" in run.output
