"""accelerate, Trainer and Lightning join the world, or the test fails and says what to set."""

import re
import sys
from pathlib import Path

import pytest
from inner_run import Project
from needs import needs_sim

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/existing-suites.md").read_text().partition("\n## accelerate, ")[2]
# Lightning would have each rank import everything for itself.
FORKED = "--dist-start-method=fork"
FAILING_ON_CPU = {
    "test_too_few_devices": ("it has 2 processes in a world of 4", "Pass devices=4 and"),
    "test_ddp_on_one_device": ("it has 1 process in a world of 2", "Pass devices=2 and"),
    "test_trainer_that_spawns": ("processes of its own, by spawn", 'Pass strategy="ddp"'),
    "test_fabric_that_forks": ("processes of its own, by fork", 'Pass strategy="ddp"'),
    "test_inherited": ("it has 1 process in a world of 2", "before the ranks were forked"),
    "test_inherited_and_only_read": ("it has 1 process in", "before the ranks were forked"),
    "test_dropped_plugin": ("accelerate dropped its FSDP plugin on cpu", "on GPUs"),
    "test_caught_and_reset": ("accelerate did not join", "Set ACCELERATE_USE_CPU=1"),
    "test_caught_and_skipped": ("it has 3 processes in a world of 2", "Pass devices=2 and"),
}
FAILING_ON_SIM = {
    "test_default_accelerator": ("it has 1 process in a world of 2", "--dist-device=cpu"),
    "test_a_chosen_device_is_no_choice_of_one_process": ("in a world of 2\n", "Pass devices=2"),
    "test_one_process_is_no_choice_of_a_device": (
        "it is on cpu where the rank is on sim",
        "--dist-device=cpu",
    ),
}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("cpu"))
    project.copy("framework_training", "framework_setups")
    recipes = re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)
    project.write(test_recipes="\n".join(recipes).replace("def test_", "def test_recipe_"))
    project.write(
        test_ordinary="""
            import os, lightning

            def test_in_the_pytest_process():
                assert "ACCELERATE_USE_CPU" not in os.environ
                assert not hasattr(lightning.Fabric.launch, "__wrapped__")
        """
    )
    return project.run("--dist-device=cpu", FORKED, "-k", "not TestOnSim")


@pytest.fixture(scope="module")
def on_sim(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sim"))
    project.copy("framework_setups")
    return project.run("--dist-device=sim", FORKED, "-k", "not TestOnCpu")


def check_failures(run, failing, scenario="framework_setups"):
    source = (ROOT / f"tests/scenarios/{scenario}.py").read_text()
    others = {name: outcome for name, outcome in run.outcomes.items() if outcome != "passed"}
    assert others == dict.fromkeys(failing, "failed")
    for name, (fault, advice) in failing.items():
        line = source.count("\n", 0, source.index("# at fault", source.index(f"def {name}("))) + 1
        parts = fault, f"  at test_{scenario}.py:{line}\n", advice, "[framework-mismatch]"
        assert re.search(".*".join(map(re.escape, parts)), run.cases[name].text, re.S), name
        assert len(run.cases[name].text.partition("\n\n")[0].splitlines()) == 4, name


def check_reuse(run, test, times):
    output = "".join(case.output for name, case in run.cases.items() if name.startswith(test))
    processes = re.findall(r"process (\d+)", output)
    assert (len(processes), len(set(processes))) == (2 * times, 2)


def test_only_what_has_not_joined_fails(on_cpu):
    check_failures(on_cpu, FAILING_ON_CPU)


def test_the_manual_shows_what_happens(on_cpu):
    assert {"test_recipe_trainer", "test_recipe_lightning"} <= on_cpu.cases.keys()
    (shown,) = re.findall(r"^```text\n(.*?)\n```", PAGE, re.M | re.S)
    text = re.sub(r"\w+\.py:\d+", "test_fit.py:12", on_cpu.cases["test_too_few_devices"].text)
    assert shown in text


def test_ranks_are_reused_and_start_afresh(on_cpu):
    check_reuse(on_cpu, "test_accelerate_starts_afresh", 4)
    check_reuse(on_cpu, "test_lightning_trains_again", 3)


@needs_sim
def test_on_sim_only_a_choice_passes(on_sim):
    check_failures(on_sim, FAILING_ON_SIM)
    check_reuse(on_sim, "test_accelerate_starts_afresh", 4)


@pytest.mark.slow
def test_what_was_made_at_import_fails_the_tests_that_read_it(project):
    project.copy("framework_imports")
    alone = "accelerate did not join the world: it has 1 process", "Set ACCELERATE_USE_CPU=1"
    failing = dict.fromkeys(("test_accelerator_is_read", "test_state_is_read"), alone)
    failing["test_trainer_is_read"] = "it has 3 processes in a world of 2", "Pass devices=2"
    run = project.run("--dist-device=cpu")
    check_failures(run, failing, "framework_imports")
    assert len(run.cases) == 7


@pytest.mark.parametrize(("use_cpu", "outcome"), [(None, "failed"), ("0", "passed")])
def test_reading_an_inherited_accelerator_fails_unless_it_was_chosen(project, use_cpu, outcome):
    project.write(
        test_it="""
            from accelerate import Accelerator

            INHERITED = Accelerator()

            def test_read(world):
                assert INHERITED.is_main_process

            def test_unread(world):
                assert world.size == 2
        """
    )
    variables = {"ACCELERATE_USE_CPU": use_cpu}
    run = project.run("--dist-device=cpu", "--dist-world-size=2", FORKED, env=variables)
    assert run.outcomes == {"test_read": outcome, "test_unread": "passed"}
    assert ("before the ranks were forked" in run.output) == (outcome == "failed")


def test_no_framework_is_imported_and_no_worker_is_told(project):
    project.write(
        test_it="""
            import os, sys, pytest, torch

            def work(rank):
                assert "ACCELERATE_USE_CPU" not in os.environ
                from accelerate import Accelerator

                assert Accelerator().num_processes == 1

            def test_adopted():
                torch.multiprocessing.spawn(work, nprocs=2)

            @pytest.mark.world(2)
            def test_own():
                assert os.environ["ACCELERATE_USE_CPU"] == "1"
                assert not [name for name in sys.modules if name.startswith(("accel", "lightn"))]
        """
    )
    run = project.run("--dist-device=cpu", "--dist-adopt")
    assert run.outcomes == {"test_adopted": "passed", "test_own": "passed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "package", "made", "size"),
    [
        ([], "lightning_fabric", "Fabric()", "strategy.num_processes"),
        (["--dist-all"], "accelerate", "PartialState()", "num_processes"),
    ],
    ids=["lightning", "accelerate"],
)
def test_what_is_made_at_import_joins_under_torchrun(project, options, package, made, size):
    """There the pytest process has a rank's variables, and could be taken for its template."""
    project.write(
        test_it=f"""
            import {package}

            MADE = {package}.{made}

            def test_it(world):
                assert MADE.{size} == world.size == 2
        """
    )
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    run = project.run("--dist-device=cpu", *options, launcher=launcher)
    assert run.outcomes == {"test_it": "passed"}
