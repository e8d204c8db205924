"""Watching the operators of a run, and making them compute in float64 on CPU.

These work below autograd, so they also cover the backward pass and recomputation.
"""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.compat.private_models import (
    GROUPED_PRODUCT,
    SOFTMAXES,
    UNSCALE,
    UPDATE_SCALE,
    TorchDispatchMode,
    decomposition_of,
    is_in_backward,
)
from pytest_distparallel.parity.conclusion import CannotCompare
from pytest_distparallel.parity.measures import CPU, epsilon, exact, widened
from pytest_distparallel.parity.names import walk
from pytest_distparallel.parity.unsharded.choices import Choices, Chooser

Rounding = Callable[[Tensor], object]
"""Rounds a float64 tensor in place."""
WORK_OF_A_CALL = 10_000
"""What passing through Python costs an operator, in elements written."""


class Watching(TorchDispatchMode):
    """Holds a run's choices, notes what it does, and refuses what it must not do."""

    supports_higher_order_operators = True
    forces_choices = True

    def __init__(self, model: nn.Module, originals: Container[int], held: Choices) -> None:
        super().__init__()
        self._modules = {id(m): (path, m) for path, m in reversed(list(walk(model)))}
        self._originals = originals
        self._dtypes = {torch.float64}
        self.chooser = Chooser(held, self.locate, forced=self.forces_choices)
        self.work = self.longest_softmax = 0

    @property
    def coarsest(self) -> torch.dtype:
        """The least precise dtype that the run computed in, which autocast hides otherwise."""
        return max(self._dtypes, key=epsilon)

    def module_in(self, frames: Iterable[tuple[FrameType, int]]) -> tuple[str, nn.Module] | None:
        """The first of the model's modules that these frames run, with its name."""
        owners = (id(frame.f_locals.get("self")) for frame, _ in frames)
        return next((self._modules[owner] for owner in owners if owner in self._modules), None)

    def locate(self, frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
        if found := self.module_in(traceback.walk_stack(None) if frames is None else frames):
            return found[0] or "the model itself"
        return "the backward pass" if is_in_backward() else "code outside the model"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise CannotCompare(
                f"the reference called the collective {func.__name__.split('.')[0]}, but it runs "
                "on one rank: give Reference a model and a loss_fn that do not communicate"
            )
        for tensor in _tensors([*args, *kwargs.values()]):
            if id(tensor) in self._originals or isinstance(tensor, DTensor):
                raise CannotCompare(
                    "loss_fn or step used the original model instead of the copy it was given: "
                    "use its first argument, not a variable from outside"
                )
        result = self._call(func, args, kwargs)
        self.work += WORK_OF_A_CALL
        if func in SOFTMAXES and result.ndim:
            self.longest_softmax = max(self.longest_softmax, result.shape[args[1]])
        if not getattr(func, "is_view", False):
            for tensor in _tensors([result]):
                self._dtypes.add(tensor.dtype)
                self.work += tensor.numel()
        return result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.chooser.see(func, args, kwargs, result)
        return result


class InFloat64(Watching):
    """Overrides casts such as `.float()`, and every device."""

    forces_choices = False

    def __init__(
        self, model: nn.Module, originals: Container[int], held: Choices, rounding: Rounding | None
    ) -> None:
        super().__init__(model, originals, held)
        self._rounding = rounding
        self.failure: tuple[Exception, str] | None = None
        """The last error from an operator, with the operator's name and place."""
        self.drawers: dict[str, nn.Module | None] = {}
        """Where random numbers were drawn."""

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_view = getattr(func, "is_view", False)
        if is_view and func is not torch.ops.aten.lift_fresh.default:
            return func(*args, **kwargs)  # must share storage; its readers promote it
        promoted = _promote(args)
        options = {key: _promote(value) for key, value in kwargs.items()}
        if options.get("dtype") is not None:
            options["dtype"] = widened(options["dtype"])
        if options.get("device") is not None and options["device"].type != "meta":
            options["device"] = CPU
        result = self._compute(func, promoted, options)
        self.chooser.see(func, promoted, options, result)
        if args and result is promoted[0] and result is not args[0] and not is_view:
            return args[0].copy_(result)  # written in place, into a tensor from outside
        if self._rounding:
            for tensor in _tensors([result]):
                # Some operators return an expanded tensor, which cannot be written to.
                if tensor.dtype == torch.float64 and not tensor.is_sparse and all(tensor.stride()):
                    self._rounding(tensor)
        return result

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        may_draw = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        before = torch.get_rng_state() if may_draw else None
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.failure = error, f"{func} in {self.locate()}"
            if (substitute := substitute_for(func)) is None:
                raise
            try:
                result = substitute(*args, **kwargs)
            except Exception:
                raise error from None
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            found = self.module_in(traceback.walk_stack(None))
            self.drawers[self.locate()] = found[1] if found else None
        return result


def _promote(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_promote, value))
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    return value if value.is_cpu and value.dtype == widened(value.dtype) else exact(value)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    lists = (value if isinstance(value, (list, tuple)) else (value,) for value in values)
    return [item for items in lists for item in items if isinstance(item, Tensor)]


_OPERATORS = Patch(
    Where.PARITY,
    "The operators of flex attention and `torch.cond`",
    "They must run in float64 on CPU, with no compiler",
)


@contextmanager
def plain_higher_order_operators() -> Iterator[None]:
    """Without the compiler, flex attention runs as torch's dense formula and `cond` as an `if`."""
    from torch._higher_order_ops.flex_attention import math_attention

    flex = vars(importlib.import_module("torch.nn.attention.flex_attention"))
    cond = vars(importlib.import_module("torch._higher_order_ops.cond"))
    patches: list[tuple[dict[str, Any], str, object]] = [
        (flex, "flex_attention_hop", math_attention),
        (flex, "_validate_device", lambda *tensors: None),
        (flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True),
        (cond, "cond_op", lambda test, yes, no, operands: (yes if test else no)(*operands)),
    ]
    with ExitStack() as undoing:
        for module, name, replacement in patches:
            if name in module:
                undoing.enter_context(_OPERATORS.set_item(module, name, replacement))
        yield


def substitute_for(operator: Any) -> Callable[..., Any] | None:
    return SUBSTITUTES.get(str(operator)) or decomposition_of(operator)


def grouped_product(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.grouped_mm`. An operand of two dimensions is cut into groups that end at `offs`."""
    if bias is not None:
        raise NotImplementedError("a grouped product with a bias")
    if offs is None:
        return left @ right
    groups = list(enumerate(slice(*ends) for ends in pairwise([0, *offs.tolist()])))
    if left.ndim == right.ndim:
        return torch.stack([left[:, cut] @ right[cut] for _, cut in groups])
    product = left.new_zeros(left.shape[-2], right.shape[-1])
    for group, cut in groups:
        if left.ndim == 2:
            product[cut] = left[cut] @ right[group]
        else:
            product[:, cut] = left[group] @ right[:, cut]
    return product


def unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Half of `GradScaler`, whose own state must be float32."""
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale)


def update_scale(
    scale: Tensor, clean_steps: Tensor, found_inf: Tensor, growth: float, backoff: float, wait: int
) -> Tensor:
    if found_inf:
        clean_steps.zero_()
        return scale.mul_(backoff)
    return scale if clean_steps.add_(1).remainder_(wait) else scale.mul_(growth)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    GROUPED_PRODUCT: grouped_product,
    UNSCALE: unscale,
    UPDATE_SCALE: update_scale,
}
