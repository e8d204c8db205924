"""What the unsharded model is made to compute for each kind of check."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.names import buffers_of, parameters_of, walk
from pytest_distparallel.parity.nests import copy_with, tensors_in

OUTPUT = "output"
RETURNED = "."
"""Starts the names of what loss_fn returns, since a model may have a layer called "output"."""
GRADIENT_NORM = "gradient norm"
NOT_A_LOSS = (
    "loss_fn did not return a scalar with a gradient, or the Reference was made under no_grad: "
    "return the loss alone, or check what it returns with assert_outputs_match"
)

Results = dict[str, Tensor]
MakeOptimizer = Callable[[nn.Module], torch.optim.Optimizer]


@dataclass(frozen=True)
class Run:
    """A fresh copy of the model, in the precision of one run."""

    model: nn.Module
    loss_fn: Callable[[Any, Any], Any]
    own_batch: object
    convert_input: Callable[[Tensor], Tensor]
    convert_weight: Callable[[Tensor], Tensor]

    def batch(self, batch: object) -> object:
        return copy_with(batch, self.convert_input)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Swaps in the weights to compute with. The optimizer steps the stored ones."""
        stored = [(parameter, parameter.data) for parameter in self.model.parameters()]
        for parameter, data in stored:
            parameter.data = self.convert_weight(data)
        yield
        for parameter, data in stored:
            gradient, parameter.grad = parameter.grad, None
            parameter.data = data
            parameter.grad = None if gradient is None else gradient.to(data.dtype)


Program = Callable[[Run], Results]


def step(run: Run) -> Results:
    """The outputs, then if they are a loss every gradient, in the order that they finish."""
    batch = run.batch(run.own_batch)
    leaves = _distinct([*parameters_of(run.model), *tensors_in(batch, "batch")])
    finished: dict[str, None] = {}
    with run.computing():
        for name, leaf in leaves.items():
            if leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(partial(_move_last, finished, name))
        output = run.loss_fn(run.model, batch)
        results = {path: t.detach() for path, t in tensors_in(output, RETURNED + OUTPUT)}
        if _is_loss(output):
            output.backward()
        gradients = {name: leaves[name].grad for name in finished}
    return results | {name: g.to_dense() for name, g in gradients.items() if g is not None}


def gradient_norm(norm_type: float, run: Run) -> Results:
    with run.computing():
        _backward(run, run.own_batch)
    gradients = [p.grad.to_dense() for p in run.model.parameters() if p.grad is not None]
    return {GRADIENT_NORM: torch.nn.utils.get_total_norm(gradients, norm_type)}


def training(
    make_optimizer: MakeOptimizer, batches: Sequence[object], max_norm: float | None, run: Run
) -> Results:
    """Each step's loss and gradient norm, then the weights and buffers."""
    optimizer, results = _optimizer(make_optimizer, run.model), {}
    for number, batch in enumerate(batches, 1):
        run.model.zero_grad()
        with run.computing():
            results[f"loss at step {number}"] = _backward(run, batch)
        gradients = [p.grad.to_dense() for p in run.model.parameters() if p.grad is not None]
        norm = results[f"{GRADIENT_NORM} at step {number}"] = nn.utils.get_total_norm(gradients)
        if max_norm is not None:
            nn.utils.clip_grads_with_norm_(run.model.parameters(), max_norm, norm)
        optimizer.step()
    return results | dict(reversed(weights(run.model).items()))


def weights(model: nn.Module) -> Results:
    tensors = _distinct([*buffers_of(model), *parameters_of(model)])
    return {name: tensor.detach() for name, tensor in tensors.items()}


def module_outputs(run: Run) -> Results:
    """Keyed "module:path:call", in the order that the calls return."""
    results: Results = {}

    def record(name: str, path: str, tensor: Tensor) -> None:
        call = sum(key.startswith(f"{name}:{path}:") for key in results)
        results[f"{name}:{path}:{call}"] = tensor

    with run.computing(), recording(dict(walk(run.model)), record), torch.no_grad():
        run.loss_fn(run.model, run.batch(run.own_batch))
    return results


@contextmanager
def recording(
    modules: dict[str, nn.Module], record: Callable[[str, str, Tensor], None]
) -> Iterator[None]:
    """Calls `record(module name, path, tensor)` for each floating-point tensor returned."""

    def hook(name: str, module: nn.Module, args: object, output: object) -> None:
        for path, tensor in tensors_in(output, OUTPUT):
            if tensor.is_floating_point():
                record(name, path, tensor.detach().clone())

    handles = [m.register_forward_hook(partial(hook, name)) for name, m in modules.items()]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _backward(run: Run, batch: object) -> Tensor:
    loss = run.loss_fn(run.model, run.batch(batch))
    if not _is_loss(loss):
        raise CannotCompare(NOT_A_LOSS)
    loss.backward()
    return loss.detach().reshape(())


def _optimizer(make_optimizer: MakeOptimizer, model: nn.Module) -> torch.optim.Optimizer:
    optimizer = make_optimizer(model)
    own = set(map(id, model.parameters()))
    if not isinstance(optimizer, torch.optim.Optimizer) or any(
        id(parameter) not in own
        for group in optimizer.param_groups
        for parameter in group["params"]
    ):
        raise CannotCompare(
            "optimizer must build a new optimizer for the model it is given, "
            "as in lambda model: torch.optim.SGD(model.parameters(), lr=0.1)"
        )
    return optimizer


def _is_loss(output: object) -> bool:
    return isinstance(output, Tensor) and output.numel() == 1 and output.requires_grad


def _distinct(tensors: Sequence[tuple[str, Tensor]]) -> Results:
    """Each tensor under its first name."""
    first: dict[int, str] = {}
    return {first.setdefault(id(tensor), name): tensor for name, tensor in tensors}


def _move_last(order: dict[str, None], name: str, leaf: Tensor) -> None:
    order.pop(name, None)
    order[name] = None
