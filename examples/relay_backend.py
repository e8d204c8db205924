"""A small torch.distributed backend in Python, to copy when porting your own.

It makes every collective out of one primitive, `_exchange`, which sends some tensors and receives
others. gloo's send and recv stand in for the transport that your hardware has. It is written to
be read, not to be fast.

    pytest --pyargs pytest_distparallel.suites --dist-import=relay_backend --dist-backend=relay
"""

# torch's stubs describe how a group is called, with overloads that a subclass never receives.
# mypy: disable-error-code="override, assignment, call-arg"

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

NAME = "relay"
# Keeps the collectives' messages apart from the user's, whose tags are small.
_COLLECTIVE_TAG = 2**30
_COMBINE: list[tuple[Any, Callable[[Tensor, Tensor], Tensor]]] = [
    (dist.ReduceOp.SUM, torch.add),
    (dist.ReduceOp.AVG, torch.add),
    (dist.ReduceOp.PRODUCT, torch.mul),
    (dist.ReduceOp.MIN, torch.minimum),
    (dist.ReduceOp.MAX, torch.maximum),
    (dist.ReduceOp.BAND, torch.bitwise_and),
    (dist.ReduceOp.BOR, torch.bitwise_or),
    (dist.ReduceOp.BXOR, torch.bitwise_xor),
]

Peers = Iterable[tuple[int, Tensor]]


class Done(dist.Work):
    """The handle of a collective that finished before it returned."""

    def __init__(self, result: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._result = list(result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._result)
        return future


class RelayGroup(dist.ProcessGroup):
    """Ranks here count within the group. torch wraps most tensors in a list of one."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._wire: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._name = self._description = ""

    def _exchange(self, outgoing: Peers, incoming: Peers) -> Done:
        sent = {peer: tensor.detach().clone().contiguous() for peer, tensor in outgoing}
        targets = dict(incoming)
        arrived = {peer: tensor.new_empty(tensor.shape) for peer, tensor in targets.items()}
        if self.rank() in sent:
            arrived[self.rank()] = sent.pop(self.rank())
        works = [
            self._wire.recv([tensor], peer, _COLLECTIVE_TAG)
            for peer, tensor in arrived.items()
            if peer != self.rank()
        ]
        works += [self._wire.send([tensor], peer, _COLLECTIVE_TAG) for peer, tensor in sent.items()]
        for work in works:
            work.wait()
        for peer, tensor in targets.items():
            tensor.detach().copy_(arrived[peer].view(tensor.shape))
        return Done(list(targets.values()))

    def _combine(self, parts: list[Tensor], op: Any) -> Tensor:
        combine = next((function for known, function in _COMBINE if op == known), None)
        if combine is None:
            # Raised alike on every rank, this is reported as "unsupported".
            raise NotImplementedError(f"{NAME} does not support this reduce op")
        if op == dist.ReduceOp.AVG:
            parts = [part / len(parts) for part in parts]
        return functools.reduce(combine, parts)

    def _reduce_into(self, output: Tensor, inputs: Sequence[Tensor], op: Any) -> Done:
        """Send `inputs[r]` to rank r, and combine what arrives."""
        parts = [output.new_empty(output.shape) for _ in inputs]
        self._exchange(enumerate(inputs), enumerate(parts))
        output.detach().copy_(self._combine(parts, op))
        return Done([output])

    def _to_all(self, tensor: Tensor) -> Peers:
        return enumerate([tensor] * self.size())

    def _split(self, tensor: Tensor, sizes: Sequence[int] = ()) -> Sequence[Tensor]:
        tensor = tensor.detach()
        return tensor.split(list(sizes)) if sizes else tensor.tensor_split(self.size())

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Done:
        outgoing = self._to_all(tensors[0]) if self.rank() == opts.rootRank else ()
        return self._exchange(outgoing, [(opts.rootRank, tensors[0])])

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Done:
        for tensor in tensors:
            self._reduce_into(tensor, [tensor] * self.size(), opts.reduceOp)
        return Done(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Done:
        mine = tensors[0] if self.rank() == opts.rootRank else tensors[0].clone()
        return self._reduce_into(mine, [mine] * self.size(), opts.reduceOp)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Done:
        return self._exchange(self._to_all(inputs[0]), enumerate(outputs[0]))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Done:
        return self._exchange(self._to_all(tensor), enumerate(self._split(output)))

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Done:
        incoming = enumerate(outputs[0]) if self.rank() == opts.rootRank else ()
        return self._exchange([(opts.rootRank, inputs[0])], incoming)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Done:
        outgoing = enumerate(inputs[0]) if self.rank() == opts.rootRank else ()
        return self._exchange(outgoing, [(opts.rootRank, outputs[0])])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Done:
        return self._reduce_into(outputs[0], inputs[0], opts.reduceOp)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Done:
        return self._reduce_into(output, self._split(tensor), opts.reduceOp)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Done:
        return self._exchange(enumerate(inputs), enumerate(outputs))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_sizes: list[int], in_sizes: list[int], opts: Any
    ) -> Done:
        outgoing, incoming = self._split(tensor, in_sizes), self._split(output, out_sizes)
        return self._exchange(enumerate(outgoing), enumerate(incoming))

    def barrier(self, opts: Any = None) -> Done:
        return self._reduce_into(torch.zeros(1), [torch.zeros(1)] * self.size(), dist.ReduceOp.SUM)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        return self._wire.send(tensors, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        return self._wire.recv(tensors, peer, tag)

    # DTensor calls the coalesced forms.

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Done:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, tensor)
        return Done(outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Done:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, tensor, opts)
        return Done(outputs)

    allreduce_coalesced = allreduce

    # What older releases of torch call these methods.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _refuse(self, *arguments: object) -> Done:
        raise NotImplementedError(f"{NAME} does not support this call")

    allgather_coalesced = gather_single = recv_anysource = _refuse

    # torch keeps a group's names and traits in a C++ backend, which a group in Python lacks.

    def _get_backend(self, device: torch.device) -> Any:
        return self._wire  # batch_isend_irecv asks it whether sends can be coalesced.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


dist.Backend.register_backend(NAME, RelayGroup, devices=["cpu"])
