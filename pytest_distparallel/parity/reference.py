"""The public face of the oracle."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion
from pytest_distparallel.parity.exchange import Exchange
from pytest_distparallel.parity.judging import checks
from pytest_distparallel.parity.judging.checks import Comparison
from pytest_distparallel.parity.judging.modules import ModuleJudge, record_outputs
from pytest_distparallel.parity.judging.tensors import Expected, Judge
from pytest_distparallel.parity.names import Inventory, Model, Names, is_data_parallel, parts_of
from pytest_distparallel.parity.nests import tensors_in
from pytest_distparallel.parity.protocol import Check, conduct
from pytest_distparallel.parity.sharded.declarations import Shards
from pytest_distparallel.parity.sharded.holding import Holding
from pytest_distparallel.parity.sharded.layout import Restorers
from pytest_distparallel.parity.unsharded import programs
from pytest_distparallel.parity.unsharded.programs import GRADIENT_NORM, OUTPUT, MakeOptimizer
from pytest_distparallel.parity.unsharded.runs import Unsharded

Number = Tensor | float


class Reference:
    """What an unsharded model computes, to compare a sharded run with.

    Make it on every rank before sharding, from the whole model and the whole batch.
    `loss_fn(model, batch)` returns a scalar loss or, to check outputs alone, any nest of tensors.
    `compute_dtype` is what mixed precision casts the weights to. Rank 0 copies the model and runs
    the copy; the arguments are left as they are.

    Every `assert_` method is collective over the default group and ends alike on all ranks. It
    raises `WrongResult` for a mismatch, and `CannotCompare` for misuse, the constructor's too.
    They share these arguments:

    - `model`: this rank's module, or a list of its stages.
    - `shards`: the layout of plain tensors, as in `{"*.up.weight": (mesh, [Shard(0)])}`.
    - `names`: from this rank's names to the reference's; prefixes, a function, or one per stage.
    - `replicated`: several ranks are meant to hold the whole model, with no wrapper.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Any,
        loss_fn: Callable[[Any, Any], Any],
        *,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        self._batch, self._loss_fn = batch, loss_fn
        self._problem: Conclusion | None = None
        self._batch_checksum = 0
        try:
            _validate(model, batch, loss_fn, compute_dtype)
            self._inventory = Inventory.of(model)
            self._batch_checksum = _checksum(batch)
            if Exchange.current().rank == 0:
                self._unsharded = Unsharded(model, batch, loss_fn, compute_dtype)
        except Exception as error:
            # Raising here would strand the other ranks in their next collective.
            self._problem = Conclusion.of(error, "copying the model and the batch")

    def assert_matches(
        self,
        model: Model,
        loss: Number | None = None,
        *,
        batch: object = None,
        forward: Callable[[], object] | None = None,
        shards: Shards | None = None,
        names: Names | None = None,
        replicated: bool = False,
    ) -> None:
        """Check every gradient, and the whole batch's loss on the ranks that pass it.

        With `batch`, the gradients of its tensors are checked too. After a mismatch, `forward()`
        is run to find the first module whose output diverges.
        """
        __tracebackhide__ = True

        def collect(holding: Holding) -> None:
            holding.add_model(model, names, replicated)
            holding.add_gradients()
            holding.add_scalar(checks.LOSS, loss)
            if batch is not None:
                holding.add_input_gradients(batch)

        check = self._comparing(checks.gradients, checks.explain_gradients)
        call = "assert_matches" + ("" if forward is None else " with forward=")
        conclusion = self._conduct(call, shards, collect, check)
        conclusion = self._with_weights_note(conclusion, model, shards, names)
        if conclusion.is_wrong and conclusion.compared:
            conclusion = conclusion.with_note(self._module_note(model, forward, names, conclusion))
        conclusion.deliver()

    def assert_outputs_match(
        self,
        model: Model,
        outputs: object,
        *,
        shards: Shards | None = None,
        names: Names | None = None,
        replicated: bool = False,
    ) -> None:
        """Check what `loss_fn` returns. Its tensors are named "output", "output.logits" and so on.

        A rank that has no outputs passes None.
        """
        __tracebackhide__ = True

        def collect(holding: Holding) -> None:
            holding.add_model(model, names, replicated)
            for path, tensor in tensors_in(outputs, OUTPUT):
                holding.add(path, tensor)
            if any(piece.axes for piece in holding.tensors):
                holding.holds_whole_model = False

        check = self._comparing(checks.outputs, checks.explain)
        conclusion = self._conduct("assert_outputs_match", shards, collect, check)
        self._with_weights_note(conclusion, model, shards, names).deliver()

    def assert_grad_norm_matches(self, norm: Number | None, *, norm_type: float = 2.0) -> None:
        """Check the norm of all the gradients together, on the ranks that pass it."""
        __tracebackhide__ = True
        self._conduct(
            f"assert_grad_norm_matches(norm_type={norm_type})",
            None,
            lambda holding: holding.add_scalar(GRADIENT_NORM, norm),
            self._comparing(partial(checks.gradient_norm, norm_type=norm_type), checks.explain),
        ).deliver()

    def assert_weights_match(
        self,
        model: Model,
        optimizer: MakeOptimizer,
        *,
        steps: int | None = None,
        batches: Sequence[Any] | None = None,
        max_norm: float | None = None,
        losses: Sequence[Number] | None = None,
        grad_norms: Sequence[Number] | None = None,
        shards: Shards | None = None,
        names: Names | None = None,
        replicated: bool = False,
    ) -> None:
        """Check the weights after training, and that replicas agree with one another.

        The reference is trained by `optimizer(its_model)`: a step for each of `batches`, or
        `steps` steps (one by default) on its own batch, clipping the norm to `max_norm`.
        `losses` and `grad_norms` hold one value a step, the norms taken before clipping.
        """
        __tracebackhide__ = True

        def collect(holding: Holding) -> None:
            count = _count_steps(optimizer, steps, batches, max_norm)
            holding.add_model(model, names, replicated)
            holding.add_weights(buffers=True)
            holding.add_series(checks.LOSS, losses, count)
            holding.add_series(GRADIENT_NORM, grad_norms, count)

        def expect(unsharded: Unsharded) -> Expected:
            data = batches or [unsharded.batch] * (steps or 1)
            training = partial(programs.training, optimizer, data, max_norm)
            return checks.trained_weights(unsharded, training)

        check = self._comparing(expect, checks.explain)
        self._conduct("assert_weights_match", shards, collect, check).deliver()

    def assert_modules_match(
        self,
        model: Model,
        forward: Callable[[], object] | None = None,
        *,
        shards: Shards | None = None,
        names: Names | None = None,
    ) -> None:
        """Run `forward()` and name the first module whose output diverges, if one does.

        By default it runs `loss_fn` on the reference's batch. Slices of an output need no
        declaring; `shards` may name modules, such as those that return partial sums.
        """
        __tracebackhide__ = True
        self._compare_modules(model, forward, shards, names).deliver()

    def _compare_modules(
        self,
        model: Model,
        forward: Callable[[], object] | None,
        shards: Shards | None,
        names: Names | None,
    ) -> Conclusion:
        def prepare(holding: Holding) -> None:
            if not (callable(forward) or (forward is None and isinstance(model, nn.Module))):
                raise CannotCompare("forward must be a function that runs the model or its stages")
            holding.add_model(model, names, replicated=True)

        def collect(holding: Holding) -> None:
            for name, path, tensor in outputs:
                holding.add(f"{name}:{path}", tensor, declared_as=name or OUTPUT)

        def check(restorers: Restorers) -> Check:
            return ModuleJudge(self._unsharded.baseline(programs.module_outputs), restorers)

        # The forward pass communicates, so every rank must be fit to start it.
        unfit = self._conduct("assert_modules_match", None, prepare, lambda _: _Agreement())
        if unfit.message:
            return unfit
        parts = parts_of(model, names, self._inventory)
        outputs = record_outputs(parts, forward or partial(self._loss_fn, model, self._batch))
        return self._conduct("assert_modules_match", shards, collect, check)

    def _module_note(
        self,
        model: Model,
        forward: Callable[[], object] | None,
        names: Names | None,
        conclusion: Conclusion,
    ) -> str | None:
        if forward is None:
            hint = "Pass forward= to have the first module whose output diverges named."
            return hint if checks.FORWARD_FAULT in (conclusion.message or "") else None
        found = self._compare_modules(model, forward, None, names)
        if found.message is None:
            return (
                "Every module's output matches, so look at the loss, the order of "
                "microbatches and the backward pass."
            )
        headline = found.message.partition("\n")[0]
        return f"{headline[0].upper()}{headline[1:]}."

    def _conduct(
        self,
        call: str,
        shards: Shards | None,
        collect: Callable[[Holding], None],
        make_check: Callable[[Restorers], Check],
    ) -> Conclusion:
        def hold(rank: int) -> Holding:
            if self._problem:
                raise self._problem.kind(self._problem.message)
            holding = Holding(rank, self._inventory, shards)
            collect(holding)
            return holding

        return conduct(call, self._batch_checksum, hold, make_check)

    def _comparing(
        self, expect: Callable[[Unsharded], Expected], explain: Callable[..., str]
    ) -> Callable[[Restorers], Check]:
        return lambda restorers: Comparison(
            Judge(expect(self._unsharded), restorers), partial(explain, self._unsharded)
        )

    def _with_weights_note(
        self, conclusion: Conclusion, model: Model, shards: Shards | None, names: Names | None
    ) -> Conclusion:
        """After a mismatch, see whether the two models even had the same weights."""
        if not (conclusion.is_wrong and conclusion.compared):
            return conclusion

        def collect(holding: Holding) -> None:
            holding.add_model(model, names, replicated=True)
            holding.add_weights(buffers=False)
            holding.declarations.used.update(holding.declarations.patterns)

        check = self._comparing(checks.starting_weights, checks.explain_starting_weights)
        weights = self._conduct("the check of the starting weights", shards, collect, check)
        return conclusion.with_note(weights.message) if weights.is_wrong else conclusion


class _Agreement:
    """A check with nothing to compare, which only learns whether any rank has a problem."""

    def take(self, held: object) -> None:
        pass

    def conclusion(self) -> Conclusion:
        return Conclusion()


def _validate(model: object, batch: object, loss_fn: object, compute_dtype: object) -> None:
    if not isinstance(model, nn.Module):
        raise CannotCompare(f"Reference needs an nn.Module first, not {type(model).__name__}")
    if not callable(loss_fn):
        raise CannotCompare("Reference needs a function third: Reference(model, batch, loss_fn)")
    if compute_dtype is not None and not (
        isinstance(compute_dtype, torch.dtype) and compute_dtype.is_floating_point
    ):
        raise CannotCompare(
            f"compute_dtype={compute_dtype!r} is not a floating-point dtype such as torch.bfloat16"
        )
    if is_data_parallel(model):
        raise CannotCompare("the model is already wrapped: make the Reference before DDP or FSDP")
    tensors = chain(model.named_parameters(), model.named_buffers(), tensors_in(batch, "batch"))
    for name, tensor in tensors:
        if isinstance(tensor, DTensor):
            raise CannotCompare(f"{name} is already sharded: make the Reference before sharding")
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise CannotCompare(f"{name} has no values yet: initialise it before the Reference")


def _count_steps(
    optimizer: object, steps: int | None, batches: Sequence[Any] | None, max_norm: float | None
) -> int:
    if not callable(optimizer):
        raise CannotCompare(
            "optimizer must be a function that builds one, "
            "as in lambda model: torch.optim.SGD(model.parameters(), lr=0.1)"
        )
    if max_norm is not None and not max_norm > 0:
        raise CannotCompare(f"max_norm={max_norm!r} must be positive, or None for no clipping")
    if steps is not None and (type(steps) is not int or steps < 1):
        raise CannotCompare(f"steps={steps!r} must be a positive integer")
    if batches is None:
        return steps or 1
    if not isinstance(batches, (list, tuple)) or not batches or steps not in (None, len(batches)):
        raise CannotCompare("batches= must be a list with one whole batch for each step")
    return len(batches)


def _checksum(batch: object) -> int:
    checksum = 0
    for _, tensor in tensors_in(batch, ""):
        values = tensor.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
        checksum = zlib.crc32(values.numpy().tobytes(), checksum)
    return checksum
