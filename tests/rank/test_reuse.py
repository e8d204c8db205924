"""What libraries leave behind on reused ranks is put back, and a failure tells of the reuse."""

import re

import pytest

TWO = ("--dist-device=cpu", "--dist-world-size=2")


def test_a_failure_names_the_tests_before_it(project, two_ranks):
    project.write(
        test_it="""
            import pytest

            seen = []

            @pytest.mark.parametrize("n", range(5))
            def test_leaves(world, n):
                seen.append(n)

            def test_finds(world):
                assert not seen

            def test_on_new_ranks(world):
                assert seen
        """
    )
    cases = project.run(*two_ranks).cases
    assert cases["test_finds"].text.splitlines()[-2:] == [
        "These ranks first ran 2 tests that -v lists, then "
        "test_leaves[2], test_leaves[3], test_leaves[4].",
        "--dist-isolate rules out what those left behind.",
    ]
    assert "--dist-isolate" not in cases["test_on_new_ranks"].text
    assert project.run(*two_ranks, "--dist-isolate").outcomes["test_finds"] == "passed"


def test_accelerate_starts_afresh_unless_a_wider_fixture_made_it(project, two_ranks):
    project.write(
        test_it="""
            import os, pytest
            from accelerate import Accelerator

            pytestmark = pytest.mark.world

            @pytest.mark.parametrize("precision", ["no", "bf16", "no"])
            def test_own(precision):
                print("process", os.getpid())
                accelerator = Accelerator(cpu=True, mixed_precision=precision)
                assert (accelerator.num_processes, accelerator.mixed_precision) == (2, precision)

            class TestShared:
                @pytest.fixture(scope="class")
                @staticmethod
                def accelerator():
                    return Accelerator(cpu=True, mixed_precision="bf16")

                @pytest.mark.parametrize("turn", [0, 1])
                def test_shared(self, accelerator, turn):
                    assert (accelerator.num_processes, accelerator.mixed_precision) == (2, "bf16")

            def test_after():
                print("process", os.getpid())
                assert Accelerator(cpu=True, mixed_precision="no").mixed_precision == "no"
        """
    )
    cases = project.run(*two_ranks).cases
    assert [case.outcome for case in cases.values()] == ["passed"] * 6
    processes = re.findall(r"process (\d+)", "".join(case.output for case in cases.values()))
    assert (len(processes), len(set(processes))) == (8, 2)


@pytest.mark.slow
def test_lightning_trains_twice_on_the_same_ranks(project):
    project.write(
        test_it="""
            import os, lightning, pytest, torch
            from lightning.pytorch.demos.boring_classes import BoringModel

            @pytest.mark.parametrize("precision", ["bf16-mixed", "64-true", "32-true"])
            def test_fit(world, precision):
                assert "PL_GLOBAL_SEED" not in os.environ
                assert not torch.are_deterministic_algorithms_enabled()
                print("process", os.getpid())
                lightning.seed_everything(3, verbose=False)
                trainer = lightning.Trainer(
                    accelerator="cpu", devices=2, strategy="ddp", precision=precision,
                    deterministic=True, max_steps=2, barebones=True,
                )
                trainer.fit(model := BoringModel())
                assert (trainer.world_size, trainer.global_rank) == (2, world.rank)
                world.assert_same(model)
        """
    )
    cases = project.run(*TWO).cases.values()
    assert [case.outcome for case in cases] == ["passed"] * 3
    assert len({case.output.partition("process")[2].split()[0] for case in cases}) == 1
