"""--dist-vary tries other seeds, hash orders and timings, and --dist-seed repeats it."""

import re

import pytest
from inner_run import TWO_TEMPLATES, Project

from pytest_distparallel.rank import variation

OPTIONS = "--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.2"
RUNS = variation.HASH_ORDERS + 1


def draws(project):
    files = sorted(project.folder.glob("draws*"))
    found = [[line.split() for line in file.read_text().splitlines()] for file in files]
    for file in files:
        file.unlink()
    return found


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("varied"))
    project.copy("alike_ranks")
    # pytest-randomly would seed every rank alike.
    run = project.run(*OPTIONS, f"--dist-vary={RUNS}", "--dist-seed=3", "-p", "randomly")
    return project, run, draws(project)


def test_the_default_shows_the_mistakes_too(project):
    project.copy("alike_ranks")
    run = project.run(*OPTIONS, env=TWO_TEMPLATES)
    assert {run.outcomes[name] for name in run.cases if "faulty" in name} == {"failed"}
    assert {run.outcomes[name] for name in run.cases if "faulty" not in name} == {"passed"}


def test_each_mistake_fails_once_and_each_twin_passes(varied):
    _, run, _ = varied
    assert len(run.cases) == 18
    for name, case in run.cases.items():
        assert case.outcome == ("failed" if "faulty" in name else "passed")
        said = re.search(rf"variation \d of {RUNS}: --dist-seed=\d+ repeats it", case.text)
        assert bool(said) == ("faulty" in name)
    assert "the module behind collective" in run.cases["test_layer_drop[faulty]"].text


def test_ranks_and_variations_all_differ(varied):
    _, _, (first, second) = varied
    assert len(first) == len(second) == RUNS
    assert len({hashed for _, hashed, _ in first + second}) == 2 * variation.HASH_ORDERS
    assert len({drawn for _, _, drawn in first + second}) == 2 * RUNS


def test_a_rank_is_held_up_around_its_call(varied):
    project, _, _ = varied
    for rank in (0, 1):
        taken = map(float, (project.folder / f"seconds{rank}").read_text().split())
        for seed, seconds in zip(variation.seeds(3, RUNS), taken, strict=True):
            assert seconds >= sum(variation.delay(seed, rank, 2, place) for place in (1, 2))


def test_a_seed_repeats_its_variation_by_itself(varied):
    project, _, before = varied
    seed = variation.seeds(3, RUNS)[-1]
    assert project.run(*OPTIONS, f"--dist-seed={seed}", "-k", "test_record").status == 0
    assert draws(project) == [rank[-1:] for rank in before]


def test_markers_judge_all_variations_together(project):
    project.write(
        test_it="""
            import os, pytest

            def run_number(name):
                with open(name, "a") as file:
                    file.write("x")
                return os.path.getsize(name)

            @pytest.mark.xfail(strict=True)
            def test_fails_in_the_second(world): assert run_number("a") != 2

            @pytest.mark.xfail(strict=True)
            def test_never_fails(world): pass

            def test_skips_and_then_fails(world):
                pytest.skip() if run_number("b") == 1 else pytest.fail("planted")

            def test_passes_and_then_skips(world):
                run_number("c") == 1 or pytest.skip()
        """
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=1", "--dist-vary=2")
    assert list(run.outcomes.values()) == ["xfailed", "failed", "failed", "passed"]
    assert "variation 2 of 2" in run.cases["test_skips_and_then_fails"].text


def test_a_fork_cannot_vary(project):
    project.write(test_it="def test_it(world): pass")
    run = project.run(*OPTIONS, "--dist-vary=2", "--dist-start-method=fork")
    assert run.status == 4
    assert "--dist-vary gives each rank its own hash seed" in run.output


@pytest.mark.parametrize("first", [0, 7, 10**30])
def test_each_rank_is_the_slow_one_in_turn_and_delays_are_bounded(first):
    def delays(seed, rank, places):
        return sum(variation.delay(seed, rank, 4, place) for place in range(places))

    seeds = variation.seeds(first, 4)
    slowest = {max(range(4), key=lambda rank: delays(seed, rank, 8)) for seed in seeds}
    assert slowest == {0, 1, 2, 3}
    assert delays(first, 0, 10_000) < 1.2
    assert all(0 < variation.hash_seed(seed, 255) < 2**32 for seed in seeds)
