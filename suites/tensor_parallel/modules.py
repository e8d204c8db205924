"""Small modules to shard, their inputs, and the check that sharding changed no number."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from pytest_distparallel import World
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.model import MLP, GPTConfig, randomize
from pytest_distparallel.suites.tensor_parallel.traffic import costs

WHOLE = Replicate()
Module = TypeVar("Module", bound=nn.Module)


def width(world: World) -> int:
    return 5 * world.size


def filled(module: Module, world: World, seed: int = 0) -> Module:
    """The module on the device, with the same awkward weights on every rank."""
    randomize(module, seed)
    return module.to(world.device)


def make_linear(world: World) -> nn.Linear:
    return filled(nn.Linear(width(world), 7 * world.size), world)


def make_mlp(world: World, seed: int = 0) -> MLP:
    return filled(MLP(GPTConfig(width=width(world), hidden=7 * world.size)), world, seed)


def make_stack(world: World) -> nn.Sequential:
    return nn.Sequential(make_mlp(world, seed=0), make_mlp(world, seed=1))


def make_input(world: World, seed: int = 0) -> Tensor:
    """Rows, positions and features, each of which the world divides. The same on every rank."""
    shape = (2 * world.size, 3 * world.size, width(world))
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(world.device)


def mlp_plan(activations: Placement = WHOLE, prefix: str = "") -> dict[str, ParallelStyle]:
    """Megatron's split of an MLP whose input and output are laid out as `activations`."""
    return {
        f"{prefix}up": ColwiseParallel(input_layouts=activations),
        f"{prefix}down": RowwiseParallel(output_layouts=activations),
    }


def share(whole: Tensor, layout: Placement, world: World) -> Tensor:
    """This rank's part, cut without DTensor's help."""
    return whole.chunk(world.size, layout.dim)[world.rank] if isinstance(layout, Shard) else whole


def placements(module: nn.Module) -> dict[str, Placement]:
    """How each parameter that is a DTensor lies on its one-dimensional mesh."""
    named = module.named_parameters()
    return {name: value.placements[0] for name, value in named if isinstance(value, DTensor)}


def bumpy_loss(output: Tensor) -> Tensor:
    """Its gradient differs from element to element, and each rank's part needs no other's."""
    return output.sin().sum()


def sgd(module: nn.Module) -> torch.optim.Optimizer:
    # The fused kernels refuse a mix of DTensors and plain tensors.
    return torch.optim.SGD(module.parameters(), lr=0.1, foreach=False)


class Twin:
    """An unsharded copy of a module, made before the module is sharded over all ranks."""

    def __init__(self, module: nn.Module, whole_input: Tensor, world: World) -> None:
        self._module, self._world = module, world
        self._input = whole_input.requires_grad_(whole_input.is_floating_point())
        self._inference = Reference(module, self._input, lambda model, x: model(x))
        self._training = Reference(module, self._input, lambda model, x: bumpy_loss(model(x)))

    def assert_same_step(
        self,
        *,
        takes: Placement = WHOLE,
        gives: Placement = WHOLE,
        forward: Mapping[str, int] | None = None,
        backward: Mapping[str, int] | None = None,
    ) -> None:
        """The output, every gradient (the input's too) and the weights after an SGD step match.

        `takes` and `gives` are the layouts of the module's input and output. `forward` and
        `backward` are the collectives that each pass must issue.
        """
        __tracebackhide__ = True
        module, mesh = self._module, self._world.mesh(tp=-1)
        trains_input = self._input.requires_grad
        x = share(self._input, takes, self._world).detach().clone().requires_grad_(trains_input)

        with _costing(forward):
            output = module(x)
        with _costing(backward):
            bumpy_loss(output).backward()

        self._inference.assert_outputs_match(module, output, shards={"output": (mesh, [gives])})
        if trains_input:
            self._training.assert_matches(module, batch=x, shards={"batch": (mesh, [takes])})
        else:
            self._training.assert_matches(module)
        sgd(module).step()
        self._training.assert_weights_match(module, sgd)


def _costing(collectives: Mapping[str, int] | None) -> AbstractContextManager[None]:
    return nullcontext() if collectives is None else costs(**collectives)
