"""Hooks that record what modules return, in the reference and on the ranks alike."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from pytest_distparallel.parity.names import INPUT, OUTPUT
from pytest_distparallel.parity.values import tensors_in

Record = tuple[str, str, Tensor]
"""A module's name, a path such as "output.0", and a copy of the tensor there."""


@contextmanager
def recording(
    modules: Mapping[str, nn.Module], inputs_of: Collection[str]
) -> Iterator[list[Record]]:
    """Every floating-point output, and the floating-point arguments of the modules `inputs_of`."""
    records: list[Record] = []

    def hook(name: str, module: nn.Module, args: Any, kwargs: Any, output: object) -> None:
        # An object beside tensors is a cache, which holds other calls' results too.
        found = list(tensors_in(output, OUTPUT, in_objects=False))
        found = found or list(tensors_in(output, OUTPUT))
        if name in inputs_of:
            given = [*enumerate(args), *kwargs.items()]
            found += [(f"{INPUT}.{key}", x) for key, x in given if isinstance(x, Tensor)]
        records.extend((name, p, t.detach().clone()) for p, t in found if t.is_floating_point())

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield records
