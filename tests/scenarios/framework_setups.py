"""Ways to set accelerate and Lightning up, on CPU ranks and on an accelerator that they lack."""

import contextlib
import os
from unittest import mock

import lightning
import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import SingleDeviceStrategy

from pytest_distparallel.parity import Reference

pytestmark = pytest.mark.world(2)
# The runs insist on `fork`, so no rank has made this one.
INHERITED = lightning.Fabric()


def processes_of(fabric):
    fabric.launch()
    return fabric.all_reduce(torch.ones(()), reduce_op="sum").item()


class TestAnywhere:
    @pytest.mark.parametrize("precision", ["no", "bf16", "no"])
    def test_accelerate_starts_afresh(self, precision):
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

    def test_accelerate_starts_afresh_after_a_wider_fixture(self):
        print("process", os.getpid())
        assert Accelerator(cpu=True, mixed_precision="no").mixed_precision == "no"

    def test_one_chosen_device(self):
        assert lightning.Trainer(accelerator="cpu", devices=1, barebones=True).world_size == 1
        assert lightning.Trainer(strategy=SingleDeviceStrategy(), barebones=True).world_size == 1


class TestOnCpu:
    @pytest.mark.parametrize("precision", ["bf16-mixed", "64-true", "32-true"])
    def test_lightning_trains_again(self, world, precision):
        assert "PL_GLOBAL_SEED" not in os.environ
        assert not torch.are_deterministic_algorithms_enabled()
        print("process", os.getpid())
        lightning.seed_everything(3, verbose=False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            precision=precision,
            deterministic=True,
            max_steps=2,
            barebones=True,
        )
        trainer.fit(model := BoringModel())
        assert (trainer.world_size, trainer.global_rank) == (2, world.rank)
        world.assert_same(model)

    def test_partial_state_joins(self):
        assert PartialState().num_processes == Accelerator().num_processes == 2

    def test_fabric_joins(self):
        assert processes_of(lightning.Fabric()) == 2

    def test_parity_sees_through_fabrics_wrapper(self, world):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 2), torch.randn(4, 4)
        reference = Reference(model, x, lambda model, x: model(x).square().mean())
        (fabric := lightning.Fabric()).launch()
        model = fabric.setup(model)
        fabric.backward(model(x.chunk(2)[world.rank]).square().mean())
        reference.assert_matches(model)

    def test_packages_imported_in_the_test_join(self):
        import lightning_fabric
        import pytorch_lightning

        assert processes_of(lightning_fabric.Fabric()) == 2
        assert pytorch_lightning.Trainer(barebones=True).world_size == 2

    def test_variables_choose_one_process(self, monkeypatch):
        with monkeypatch.context() as patch:
            for name in ("LT_DEVICES", "PL_TRAINER_DEVICES"):
                patch.setenv(name, "1")
            patch.setenv("ACCELERATE_USE_CPU", "0")
            accelerator, fabric = Accelerator(), lightning.Fabric()
            assert lightning.Trainer(barebones=True).world_size == 1
        assert accelerator.gather(torch.ones(1)).numel() == processes_of(fabric) == 1

    def test_a_state_that_cannot_be_read_only_warns(self):
        class Later(lightning.Fabric):
            strategy = None

        with pytest.warns(UserWarning, match="cannot tell whether"):
            assert Later().world_size > 0
        Accelerator().state.distributed_type = "no enumeration"
        with pytest.warns(UserWarning, match="cannot tell whether"):
            assert PartialState().num_processes == 2

    def test_mocks_are_no_mismatch(self):
        accelerator, fabric = Accelerator(), lightning.Fabric()
        with mock.patch.object(PartialState(), "num_processes", 8):
            assert (PartialState().num_processes, accelerator.num_processes) == (8, 2)
        with mock.patch.object(fabric, "_strategy") as strategy:
            fabric.launch()
            fabric.barrier()
        strategy.barrier.assert_called_once()

        class StandIn(lightning.Fabric):
            def __init__(self):
                self._strategy = mock.Mock(global_rank=5)

        assert StandIn().global_rank == 5

    def test_accelerate_compiles_whole(self, world):
        accelerator = Accelerator()

        @torch.compile(backend="eager", fullgraph=True)
        def on_main(x):
            return x * accelerator.is_main_process / accelerator.num_processes

        assert on_main(torch.ones(())) == (0.5, 0)[world.rank]

    @pytest.mark.world(2, allow=["framework-mismatch"])
    def test_allowed(self):
        assert lightning.Trainer(devices=3, barebones=True).world_size == 3

    @pytest.mark.world(2, checks="off")
    def test_checks_off(self):
        assert lightning.Trainer(devices=3, barebones=True).world_size == 3
        assert processes_of(lightning.Fabric()) == 2

    @pytest.mark.world(2, init_process_group=False)
    def test_accelerate_makes_the_group(self):
        assert Accelerator().reduce(torch.ones(()), "sum") == 2

    @pytest.mark.world(1)
    def test_world_of_one(self):
        assert Accelerator().num_processes == processes_of(lightning.Fabric()) == 1

    @pytest.mark.world(4)
    def test_too_few_devices(self):
        lightning.Trainer(devices=2, barebones=True).fit(BoringModel())  # at fault

    def test_ddp_on_one_device(self):
        lightning.Fabric(devices=1, strategy="ddp")  # at fault

    def test_trainer_that_spawns(self):
        lightning.Trainer(strategy="ddp_spawn", barebones=True).fit(BoringModel())  # at fault

    def test_fabric_that_forks(self):
        lightning.Fabric(strategy="ddp_fork").launch(processes_of)  # at fault

    def test_inherited(self):
        INHERITED.launch()  # at fault

    def test_inherited_and_only_read(self):
        assert INHERITED.is_global_zero  # at fault

    def test_dropped_plugin(self):
        Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))  # at fault

    def test_caught_and_reset(self, monkeypatch):
        monkeypatch.delenv("ACCELERATE_USE_CPU")
        with contextlib.suppress(BaseException):
            Accelerator()  # at fault
        AcceleratorState._reset_state(reset_partial_state=True)

    def test_caught_and_skipped(self):
        try:
            lightning.Fabric(devices=3)  # at fault
        except BaseException:
            pytest.skip("it cannot be made")


class TestOnSim:
    def test_default_accelerator(self):
        Accelerator()  # at fault

    def test_a_chosen_device_is_no_choice_of_one_process(self):
        lightning.Fabric(accelerator="cpu")  # at fault

    def test_one_process_is_no_choice_of_a_device(self):
        lightning.Fabric(devices=1)  # at fault
