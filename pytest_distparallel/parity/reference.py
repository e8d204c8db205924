"""The public face of the oracle."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from pytest_distparallel.parity import arguments
from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion
from pytest_distparallel.parity.gathering import gather
from pytest_distparallel.parity.judging import checks
from pytest_distparallel.parity.judging.modules import ModuleJudge
from pytest_distparallel.parity.judging.near_ties import Comparison
from pytest_distparallel.parity.judging.tensors import Expected, TensorJudge
from pytest_distparallel.parity.judging.training_run import TrainingJudge
from pytest_distparallel.parity.names import GRADIENT_NORM, LOSS, Inventory, Model, Names, parts_of
from pytest_distparallel.parity.protocol import Check, Exchange, MakeCheck, Terms, conduct
from pytest_distparallel.parity.sharded.declarations import Shards
from pytest_distparallel.parity.sharded.holding import Holding, record_outputs
from pytest_distparallel.parity.unsharded import programs
from pytest_distparallel.parity.unsharded.baseline import Baseline
from pytest_distparallel.parity.unsharded.runs import Unsharded
from pytest_distparallel.parity.unsharded.training import MakeOptimizer, MakeStep, Training
from pytest_distparallel.parity.values import inputs_in
from pytest_distparallel.world import World

Number = Tensor | float
Patterns = Sequence[str]


class Reference:
    """What an unsharded model computes, to compare a sharded run with.

    Make it on every rank before sharding, from the whole model and the whole batch.
    `loss_fn(model, batch)` returns a scalar loss or, to check outputs alone, any nest of tensors.
    `compute_dtype` is what mixed precision casts the weights to. `truth` is a model with the same
    parameters, to run in float64 where `model` cannot. The first rank of `group` copies the model
    and runs the copy; the arguments are left as they are.

    Every `assert_` method is collective over `group`, by default the world, and ends alike on its
    ranks. It raises `WrongResult` for a mismatch, and `CannotCompare` for misuse, the
    constructor's too, and for a check that could have missed a fault. They share these arguments:

    - `model`: this rank's module, or a list of its stages.
    - `shards`: the layout of plain tensors, as in `{"*.up.weight": (mesh, [Shard(0)])}`.
    - `names`: from this rank's names to the reference's; prefixes, a function, or one per stage.
    - `replicated`: several ranks are meant to hold the whole model, with no wrapper.
    - `allow_weak`: tensors that may be checked weakly or not at all, with `*` for any text.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Any,
        loss_fn: Callable[[Any, Any], Any],
        *,
        compute_dtype: torch.dtype | None = None,
        truth: nn.Module | None = None,
        group: ProcessGroup | DeviceMesh | World | None = None,
    ) -> None:
        self._begin(batch, loss_fn, group)
        self._adopt(model, compute_dtype, truth)

    @classmethod
    def from_sharded(
        cls,
        model: Model,
        make_model: Callable[[], nn.Module],
        batch: Any,
        loss_fn: Callable[[Any, Any], Any],
        *,
        shards: Shards | None = None,
        names: Names | None = None,
        compute_dtype: torch.dtype | None = None,
        truth: nn.Module | None = None,
        group: ProcessGroup | DeviceMesh | World | None = None,
    ) -> Reference:
        """Collective. For a model that is sharded before it has values, as on the meta device.

        The first rank calls `make_model()` for the unsharded model, which gets `model`'s weights.
        """
        __tracebackhide__ = True
        self = cls.__new__(cls)
        self._begin(batch, loss_fn, group)
        found = gather(Exchange.over(self._group), model, make_model, batch, shards, names)
        self._inventory, self._note = found.inventory, found.note
        self._adopt(found.model, compute_dtype, truth, is_given=False)
        return self

    def _begin(self, batch: Any, loss_fn: Callable[[Any, Any], Any], group: object) -> None:
        group = group.group if isinstance(group, World) else group
        self._batch, self._loss_fn, self._group = batch, loss_fn, arguments.group_of(group)
        self._problem: Conclusion | None = None
        self._note: str | None = None

    def _adopt(
        self,
        model: Any,
        compute_dtype: torch.dtype | None,
        truth: nn.Module | None,
        is_given: bool = True,
    ) -> None:
        """A model that was gathered rather than given exists on the judging rank alone."""
        batch, loss_fn, is_judge = self._batch, self._loss_fn, Exchange.over(self._group).is_judge
        try:
            if is_given or is_judge:
                arguments.validate(model, batch, loss_fn, compute_dtype, truth)
                self._inventory = Inventory.of(model)
            self._batch_checksum = _checksum(batch)
            if is_judge:
                unsharded = Unsharded(model, batch, loss_fn, compute_dtype, truth)
                # Now, since sharding may patch the classes or the globals that the model uses.
                self._first_step = Baseline.of_first_step(unsharded)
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
        allow_weak: Patterns = (),
    ) -> None:
        """Check every gradient, and the whole batch's loss on the ranks that pass it.

        With `batch`, the gradients of its tensors are checked too. After a mismatch, `forward()`
        is run to find the first module whose output diverges.
        """
        __tracebackhide__ = True

        def collect(holding: Holding) -> None:
            holding.add_model(model, names, replicated)
            holding.add_gradients()
            holding.add_scalar(LOSS, loss)
            if batch is not None:
                holding.add_input_gradients(batch)

        check = self._comparing(checks.gradients)
        call = "assert_matches" + ("" if forward is None else " with forward=")
        conclusion = self._conduct(call, shards, collect, check, allow_weak)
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
        allow_weak: Patterns = (),
    ) -> None:
        """Check what `loss_fn` returns. Its tensors are named "output", "output.logits" and so on.

        A rank that has no outputs passes None.
        """
        __tracebackhide__ = True

        def collect(holding: Holding) -> None:
            holding.add_model(model, names, replicated)
            holding.add_outputs(outputs)

        check = self._comparing(checks.outputs)
        conclusion = self._conduct("assert_outputs_match", shards, collect, check, allow_weak)
        self._with_weights_note(conclusion, model, shards, names).deliver()

    def assert_grad_norm_matches(
        self, norm: Number | None, *, norm_type: float = 2.0, allow_weak: Patterns = ()
    ) -> None:
        """Check the norm of all the gradients together, on the ranks that pass it."""
        __tracebackhide__ = True
        program = partial(programs.gradient_norm, norm_type)
        self._conduct(
            f"assert_grad_norm_matches(norm_type={norm_type})",
            None,
            lambda holding: holding.add_scalar(GRADIENT_NORM, norm),
            self._comparing(checks.gradient_norm, lambda: self._first_step.of(program)),
            allow_weak,
        ).deliver()

    def assert_weights_match(
        self,
        model: Model,
        optimizer: MakeOptimizer | None = None,
        *,
        step: MakeStep | None = None,
        steps: int | None = None,
        batches: Sequence[Any] | None = None,
        max_norm: float | None = None,
        losses: Sequence[Number] | None = None,
        grad_norms: Sequence[Number] | None = None,
        shards: Shards | None = None,
        names: Names | None = None,
        replicated: bool = False,
        allow_weak: Patterns = (),
    ) -> None:
        """Check the weights after training, and that replicas agree with one another.

        The reference is trained by `optimizer(its_model)`: a step for each of `batches`, or
        `steps` steps (one by default) on its own batch, clipping the norm to `max_norm`.
        `losses` and `grad_norms` hold one value a step, the norms taken before clipping.
        Where the optimizer cancels the scale of a gradient, as Adam does, its state or the last
        gradient is compared too.

        For any other loop, `step(its_model)` builds the optimizers and schedulers, and returns
        the function that trains on one batch and returns its loss, or its loss and the norm.
        """
        __tracebackhide__ = True

        def collect(holding: Holding) -> None:
            arguments.validate_trainer(optimizer, step, max_norm)
            count = arguments.count_steps(steps, batches)
            holding.add_model(model, names, replicated)
            holding.add_weights(buffers=True)
            holding.add_training_state()
            holding.add_series(LOSS, losses, count)
            holding.add_series(GRADIENT_NORM, grad_norms, count)

        def check(terms: Terms) -> Check:
            unsharded = self._first_step.model
            data = batches or [unsharded.batch] * (steps or 1)
            start = programs.weights(unsharded.model)
            baseline = self._first_step.of(Training(data, optimizer, max_norm, step), start)
            return Comparison(baseline, lambda b: TrainingJudge(b, terms))

        conclusion = self._conduct("assert_weights_match", shards, collect, check, allow_weak)
        conclusion.with_note(self._note if conclusion.is_wrong else None).deliver()

    def assert_modules_match(
        self,
        model: Model,
        forward: Callable[[], object] | None = None,
        *,
        shards: Shards | None = None,
        names: Names | None = None,
        allow_weak: Patterns = (),
    ) -> None:
        """Run `forward()` and name the first module whose output diverges, if one does.

        By default it runs `loss_fn` on the reference's batch. Slices of an output need no
        declaring; `shards` may name modules, such as those that return partial sums.
        """
        __tracebackhide__ = True
        self._compare_modules(model, forward, shards, names, allow_weak).deliver()

    def _compare_modules(
        self,
        model: Model,
        forward: Callable[[], object] | None,
        shards: Shards | None,
        names: Names | None,
        allow_weak: Patterns = (),
    ) -> Conclusion:
        def prepare(holding: Holding) -> None:
            if not (callable(forward) or (forward is None and isinstance(model, nn.Module))):
                raise CannotCompare("forward must be a function that runs the model or its stages")
            holding.add_model(model, names, replicated=True)

        def check(terms: Terms) -> Check:
            baseline = self._first_step.of(partial(programs.module_outputs, terms.incomplete))
            return Comparison(baseline, lambda b: ModuleJudge(b, terms))

        # The forward pass communicates, so every rank must be fit to start it.
        if (unfit := self._conduct("assert_modules_match", None, prepare, None)).message:
            return unfit
        parts = parts_of(model, names, self._inventory)
        records = record_outputs(parts, forward or partial(self._loss_fn, model, self._batch))
        return self._conduct(
            "assert_modules_match", shards, lambda h: h.add_records(*records), check, allow_weak
        )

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
                "Every module's output matches, so look at the loss and its targets, the order of "
                "microbatches and the backward pass."
            )
        headline = _sentence(found.message.partition("\n")[0])
        if found.inconclusive:
            return f"No module's output diverges. {headline}"
        return (
            f"{headline}\nThe fault is in it, or in the code just before it."
            if found.compared
            else headline
        )

    def _conduct(
        self,
        call: str,
        shards: Shards | None,
        collect: Callable[[Holding], None],
        make_check: MakeCheck | None,
        allow_weak: Patterns = (),
    ) -> Conclusion:
        exchange = Exchange.over(self._group)

        def hold() -> Holding:
            if self._problem:
                raise self._problem.kind(self._problem.message)
            holding = Holding(
                exchange.rank, self._inventory, self._batch_checksum, shards, allow_weak
            )
            collect(holding)
            if exchange.is_judge:
                self._first_step.model.guard(part.module for part in holding.parts)
            return holding

        return conduct(exchange, call, hold, make_check)

    def _comparing(
        self, expect: Callable[[Baseline], Expected], run: Callable[[], Baseline] | None = None
    ) -> MakeCheck:
        """`run` gives the baseline, where that is not the first step's."""
        return lambda terms: Comparison(
            run() if run else self._first_step, lambda b: TensorJudge(expect(b), terms)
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

        def check(terms: Terms) -> Check:
            return TensorJudge(checks.starting_weights(self._first_step), terms)

        weights = self._conduct("the check of the starting weights", shards, collect, check)
        return conclusion.with_note(weights.message if weights.is_wrong else self._note)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].removesuffix('.')}."


def _checksum(batch: object) -> int:
    checksum = 0
    for _, tensor in inputs_in(batch):
        values = tensor.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
        checksum = zlib.crc32(values.numpy().tobytes(), checksum)
    return checksum
