"""Each public call of torch.distributed that moves tensors, with the result it must give."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pytest_distparallel.suites.collectives.trial import Form, Trial

COLLECTIVES: list[Form] = []
POINT_TO_POINT: list[Form] = []


def _form(family: list[Form], **traits: bool) -> Callable[[Callable[[Trial], Any]], Form]:
    def register(call: Callable[[Trial], Any]) -> Form:
        family.append(Form(call.__name__, call, **traits))
        return family[-1]

    return register


def _first_of(*names: str) -> Callable[..., Any]:
    """A call that torch has renamed or added since the oldest release we support."""
    for name in names:
        if hasattr(dist, name):
            return getattr(dist, name)
    raise NotImplementedError(f"torch {torch.__version__} has no {names[0]}")


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(part) for part in parts])


@_form(COLLECTIVES, required=True)
def broadcast(t: Trial) -> Any:
    place = t.input if t.rank == t.root else t.output
    return dist.broadcast(place(t.value(t.root)), t.members[t.root], **t.options)


@_form(COLLECTIVES, required=True, reduces=True)
def all_reduce(t: Trial) -> Any:
    return dist.all_reduce(t.in_place(t.value(t.rank), t.reduced()), **t.options)


@_form(COLLECTIVES, reduces=True)
def all_reduce_coalesced(t: Trial) -> Any:
    tensors = [t.in_place(t.value(t.rank, n, n), t.reduced(n, n)) for n in (2, 1)]
    return dist.all_reduce_coalesced(tensors, **t.options)


@_form(COLLECTIVES, reduces=True)
def reduce(t: Trial) -> Any:
    # What the other ranks' tensors hold afterwards is not specified.
    tensor = t.in_place(t.value(t.rank), t.reduced() if t.rank == t.root else None)
    return dist.reduce(tensor, t.members[t.root], **t.options)


@_form(COLLECTIVES, required=True)
def all_gather(t: Trial) -> Any:
    outputs = [t.output(t.value(rank)) for rank in range(t.size)]
    return dist.all_gather(outputs, t.input(t.value(t.rank)), **t.options)


@_form(COLLECTIVES)
def all_gather_uneven(t: Trial) -> Any:
    parts = [t.value(rank, repeats=1 + rank % 2) for rank in range(t.size)]
    return dist.all_gather([t.output(p) for p in parts], t.input(parts[t.rank]), **t.options)


@_form(COLLECTIVES, required=True)
def all_gather_single(t: Trial) -> Any:
    call = _first_of("all_gather_single", "all_gather_into_tensor")
    parts = [t.value(rank, repeats=1) for rank in range(t.size)]
    return call(t.output(_joined(parts)), t.input(parts[t.rank]), **t.options)


@_form(COLLECTIVES)
def all_gather_coalesced(t: Trial) -> Any:
    # As many tensors as ranks is a test of its own.
    lengths = (2, 1, 3) if t.size == 2 else (2, 1)
    outputs = [[t.output(t.value(rank, n, n)) for n in lengths] for rank in range(t.size)]
    inputs = [t.input(t.value(t.rank, n, n)) for n in lengths]
    return dist.all_gather_coalesced(outputs, inputs, **t.options)


@_form(COLLECTIVES)
def gather(t: Trial) -> Any:
    outputs = [t.output(t.value(rank)) for rank in range(t.size)] if t.rank == t.root else None
    return dist.gather(t.input(t.value(t.rank)), outputs, t.members[t.root], **t.options)


@_form(COLLECTIVES)
def gather_single(t: Trial) -> Any:
    call = _first_of("gather_single")
    parts = [t.value(rank, repeats=1) for rank in range(t.size)]
    output = t.output(_joined(parts)) if t.rank == t.root else None
    return call(t.input(parts[t.rank]), output, t.members[t.root], **t.options)


@_form(COLLECTIVES, required=True)
def scatter(t: Trial) -> Any:
    inputs = [t.input(t.value(t.root, to)) for to in range(t.size)] if t.rank == t.root else None
    return dist.scatter(t.output(t.value(t.root, t.rank)), inputs, t.members[t.root], **t.options)


@_form(COLLECTIVES, reduces=True)
def reduce_scatter(t: Trial) -> Any:
    inputs = [t.input(t.value(t.rank, to)) for to in range(t.size)]
    return dist.reduce_scatter(t.output(t.reduced(t.rank)), inputs, **t.options)


@_form(COLLECTIVES, required=True, reduces=True)
def reduce_scatter_single(t: Trial) -> Any:
    call = _first_of("reduce_scatter_single", "reduce_scatter_tensor")
    whole = _joined([t.value(t.rank, to) for to in range(t.size)])
    return call(t.output(t.reduced(t.rank, repeats=1)), t.input(whole), **t.options)


@_form(COLLECTIVES)
def all_to_all(t: Trial) -> Any:
    outputs = [t.output(t.value(rank, t.rank)) for rank in range(t.size)]
    inputs = [t.input(t.value(t.rank, to)) for to in range(t.size)]
    return dist.all_to_all(outputs, inputs, **t.options)


@_form(COLLECTIVES)
def all_to_all_single(t: Trial) -> Any:
    output = t.output(_joined([t.value(rank, t.rank) for rank in range(t.size)]))
    whole = t.input(_joined([t.value(t.rank, to) for to in range(t.size)]))
    return dist.all_to_all_single(output, whole, **t.options)


@_form(COLLECTIVES)
def all_to_all_single_uneven(t: Trial) -> Any:
    def message(sender: int, to: int) -> torch.Tensor:
        return t.value(sender, to, repeats=(2 * sender + to + 1) % 3)  # Some are empty.

    received = [message(rank, t.rank) for rank in range(t.size)]
    sent = [message(t.rank, to) for to in range(t.size)]
    splits = [len(part) for part in received], [len(part) for part in sent]
    output, whole = t.output(_joined(received)), t.input(_joined(sent))
    return dist.all_to_all_single(output, whole, *splits, **t.options)


def _down_the_line(t: Trial, receive: Callable[..., Any], send: Callable[..., Any]) -> list[Any]:
    """One way only: the first rank receives nothing and the last sends nothing."""
    results = []
    if t.rank > 0:
        results.append(receive(t.output(t.value(t.rank - 1)), t.members[t.rank - 1], t.group))
    if t.rank < t.size - 1:
        results.append(send(t.input(t.value(t.rank)), t.members[t.rank + 1], t.group))
    return results


@_form(POINT_TO_POINT, required=True, has_async_op=False)
def send_recv(t: Trial) -> None:
    _down_the_line(t, dist.recv, dist.send)


@_form(POINT_TO_POINT, required=True, has_async_op=False)
def isend_irecv(t: Trial) -> None:
    for work in _down_the_line(t, dist.irecv, dist.isend):
        work.wait()


@_form(POINT_TO_POINT, required=True, has_async_op=False)
def batch_isend_irecv(t: Trial) -> None:
    """A ring, sends first. Two messages of one shape to one peer must arrive in order."""
    if t.size == 1:
        return
    before, after = (t.rank - 1) % t.size, (t.rank + 1) % t.size
    sent = [t.input(t.value(t.rank, n)) for n in range(2)]
    received = [t.output(t.value(before, n)) for n in range(2)]
    batch = [dist.P2POp(dist.isend, tensor, t.members[after], t.group) for tensor in sent]
    batch += [dist.P2POp(dist.irecv, tensor, t.members[before], t.group) for tensor in received]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


REDUCES = [all_reduce, all_reduce_coalesced, reduce]
REDUCE_SCATTERS = [reduce_scatter, reduce_scatter_single]
REDUCTIONS = [*REDUCES, *REDUCE_SCATTERS]
MOVES = [form for form in COLLECTIVES if not form.reduces]
