"""Running a model in float64 on CPU, whatever its own code asks for, and watching a normal run.

These work below autograd, so they also cover the backward pass and recomputation.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pytest_distparallel.internals.of_torch_models import TorchDispatchMode
from pytest_distparallel.parity.conclusion import CannotCompare

CPU = torch.device("cpu")


def widened(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def exact(tensor: Tensor) -> Tensor:
    # Moved first, since the device may have no float64.
    return tensor.to(CPU).to(widened(tensor.dtype))


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


class InFloat64(TorchDispatchMode):
    """Overrides casts such as `.float()`, and refuses what an unsharded run must not do."""

    def __init__(
        self, originals: Collection[int], rounding: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        self.originals, self.rounding = originals, rounding

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise CannotCompare(
                f"the reference called the collective {func.__name__.split('.')[0]}, but it runs "
                "on one rank: give Reference a model and a loss_fn that do not communicate"
            )
        promoted = self._promote(args)
        if func.is_view and func is not torch.ops.aten.lift_fresh.default:
            return func(*args, **(kwargs or {}))  # must share storage; its readers promote it
        options = {key: self._promote(value) for key, value in (kwargs or {}).items()}
        if options.get("dtype") is not None:
            options["dtype"] = widened(options["dtype"])
        if options.get("device") is not None and options["device"].type != "meta":
            options["device"] = CPU
        result = func(*promoted, **options)
        if args and result is promoted[0] and result is not args[0] and not func.is_view:
            return args[0].copy_(result)  # written in place, into a tensor from outside
        if self.rounding:
            for tensor in _tensors(result):
                # Some operators return an expanded tensor, which cannot be written to.
                if tensor.dtype == torch.float64 and not tensor.is_sparse and all(tensor.stride()):
                    tensor.copy_(self.rounding(tensor))
        return result

    def _promote(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._promote(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.originals or isinstance(value, DTensor):
            raise CannotCompare(
                "loss_fn used the original model instead of the copy it was given: "
                "use its first argument, not a variable from outside"
            )
        if value.is_meta or (value.is_cpu and value.dtype == widened(value.dtype)):
            return value
        return exact(value)


class CoarsestDtype(TorchDispatchMode):
    """Notes the least precise dtype that a run computes in, which autocast hides otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = {torch.float64}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen.update(tensor.dtype for tensor in _tensors(result))
        return result

    @property
    def dtype(self) -> torch.dtype:
        return max(self.seen, key=epsilon)


def rounding_to(dtype: torch.dtype, coarseness: float) -> Callable[[Tensor], Tensor]:
    """Rounds float64 values as `dtype` would, or to a relative step of `coarseness` if larger."""
    if epsilon(dtype) >= coarseness:
        return lambda tensor: tensor.to(dtype)

    def drop_bits(tensor: Tensor) -> Tensor:
        mantissa, exponent = torch.frexp(tensor)
        step = coarseness / 2
        return torch.ldexp((mantissa / step).round() * step, exponent.double())

    return drop_bits


def _tensors(result: Any) -> list[Tensor]:
    results = result if isinstance(result, (list, tuple)) else [result]
    return [item for item in results if isinstance(item, Tensor)]
