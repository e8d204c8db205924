"""--dist-vary tries other seeds, hash orders and schedules, and --dist-seed repeats it."""

import re

import pytest
from inner_run import TWO_TEMPLATES, Project, marked_lines
from needs import needs_sim

from pytest_distparallel.protocol.messages import Schedule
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
    assert len(run.cases) == 17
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


@pytest.mark.parametrize("first", [0, 7, 3_000_007, 20270101, 10**30])
def test_the_likeliest_schedules_come_first_whatever_the_seed(first):
    seeds = variation.seeds(first, 9)
    assert seeds[0] == first and variation.seeds(first, 1) == [first]
    assert all(0 < variation.hash_seed(seed, 255) < 2**32 for seed in seeds)
    assert len({variation.schedule(seed, 4) for seed in seeds}) == 9
    likeliest = [variation.schedule(seed, 4) for seed in variation.seeds(first, 2)[-2:]]
    assert likeliest == [Schedule("behind", (3, 2, 1, 0)), Schedule("ahead", (0, 1, 2, 3))]


def assert_races_are_named(run):
    races = {name: case for name, case in run.cases.items() if name.endswith("[faulty]")}
    assert races and {name for name in run.cases if run.outcomes[name] != "passed"} == set(races)
    for name, case in races.items():
        said = " ".join(case.text.rpartition("This variation ")[2].split())
        assert "a barrier is missing" in said and "--dist-seed=" in said
        for line in marked_lines("missing_barriers", name.removesuffix("[faulty]")):
            assert f"{line} " in said


def test_races_fail_and_correct_tests_pass(project):
    project.copy("missing_barriers", "unseen_waits")
    assert_races_are_named(run := project.run(*OPTIONS, "--dist-vary=3"))
    assert run.output.count("a timeout ran out while a rank was held") == 1
    assert (project.folder / "runs0").read_text() == "x" * 4


@needs_sim
def test_races_on_a_device_with_three_ranks(project):
    project.copy("missing_barriers")
    chosen = "many_calls or host_does_not_wait or wrong_group"
    options = "--dist-device=sim", "--dist-world-size=3", "--dist-vary=1", "-k", chosen
    assert_races_are_named(project.run(*options))
