"""The steps that every check takes, on every rank alike.

Whatever goes wrong on one rank is carried to the others rather than raised, so that all make the
same collective calls and all end with the same conclusion.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion
from pytest_distparallel.parity.sharded.holding import Holding, Manifest
from pytest_distparallel.parity.sharded.layout import Piece, Restorers
from pytest_distparallel.parity.weakness import AllowWeak, Weakness
from pytest_distparallel.tools.sharing import Peers, aligned
from pytest_distparallel.wording import name_ranks


class Check(Protocol):
    """The judging rank's side of a check."""

    def take(self, held: Mapping[Piece, Tensor]) -> None: ...

    def conclusion(self) -> Conclusion: ...


@dataclass(frozen=True)
class Terms:
    """What the judge learns from the ranks' arguments, before any tensor."""

    restorers: Restorers
    allow_weak: AllowWeak
    """With every rank's patterns, since a stage may name only its own tensors."""
    unreadable: Sequence[Weakness]
    incomplete: frozenset[str]

    @classmethod
    def of(cls, holding: Holding, manifests: Sequence[Manifest]) -> Terms:
        patterns = dict.fromkeys(pattern for m in manifests for pattern in m.allow_weak)
        return cls(
            holding.declarations.restorers,
            AllowWeak(tuple(patterns), holding.inventory),
            [weakness for manifest in manifests for weakness in manifest.unreadable],
            frozenset().union(*(manifest.incomplete for manifest in manifests)),
        )


MakeCheck = Callable[[Terms], Check]


@torch.no_grad()
def conduct(
    exchange: Exchange, call: str, collect: Callable[[], Holding], make_check: MakeCheck | None
) -> Conclusion:
    """Without `make_check`, this only learns whether any rank has a problem."""
    holding = None
    try:
        holding = collect()
        manifest = holding.manifest(call)
    except Exception as error:
        manifest = Manifest(exchange.rank, call, Conclusion.of(error, "reading the arguments"))
    manifests = exchange.share(manifest)
    if (refused := refusal(manifests)) or not make_check:
        return refused or Conclusion()
    assert holding is not None
    pieces = [piece for manifest in manifests for piece in manifest.pieces]
    arrivals = exchange.collect(pieces, holding.tensors)
    conclusion, check = Conclusion(), None
    try:
        check = make_check(Terms.of(holding, manifests)) if exchange.is_judge else None
    except Exception as error:
        conclusion = Conclusion.of(error, "running the reference")
    for held in arrivals:
        try:
            if check:
                check.take({piece: _plain(tensor) for piece, tensor in held.items()})
        except Exception as error:
            conclusion, check = Conclusion.of(error, f"comparing {next(iter(held)).name}"), None
    try:
        conclusion = _with_notes(check.conclusion(), manifests) if check else conclusion
    except Exception as error:
        conclusion = Conclusion.of(error, "running the reference")
    return exchange.share(conclusion)[0]


def refusal(manifests: Sequence[Manifest]) -> Conclusion | None:
    """Why no tensors should be compared, if there is a reason."""

    def ranks_where(test: Callable[[Manifest], object]) -> str:
        return name_ranks(manifest.rank for manifest in manifests if test(manifest))

    calls: dict[str, list[int]] = {}
    for manifest in manifests:
        calls.setdefault(manifest.call, []).append(manifest.rank)
    if len(calls) > 1:
        made = [f"{name_ranks(ranks)} called {call}" for call, ranks in calls.items()]
        return Conclusion(f"{'; '.join(made)}: make the same check on every rank", CannotCompare)
    if problem := next((manifest.problem for manifest in manifests if manifest.problem), None):
        return Conclusion(
            f"{ranks_where(lambda m: m.problem == problem)}: {problem.message}", problem.kind
        )
    used = frozenset().union(*(manifest.used_patterns for manifest in manifests))
    if unused := frozenset().union(*(manifest.patterns for manifest in manifests)) - used:
        return Conclusion(
            f"shards[{min(unused)!r}] matches nothing on any rank: use the reference's names, "
            'with * for any text, as in "*.up.weight"',
            CannotCompare,
        )
    series = [item for manifest in manifests for item in manifest.series.items()]
    if empty := {name for name, _ in series} - {name for name, length in series if length}:
        return Conclusion(
            f"the list of {min(empty)} values is empty on every rank that passed one: "
            "append a value at each step, or pass None",
            CannotCompare,
        )
    if sum(manifest.holds_whole_model for manifest in manifests) > 1:
        return Conclusion(
            f"the model was never sharded: {ranks_where(lambda m: m.holds_whole_model)} each hold "
            "all of it, with no wrapper for data parallelism, so a match would prove nothing. "
            "Check the plan's keys for typos, or pass replicated=True if this is meant"
        )
    return None


def _with_notes(conclusion: Conclusion, manifests: Sequence[Manifest]) -> Conclusion:
    judge = manifests[0]
    others = [m.rank for m in manifests if m.batch_checksum != judge.batch_checksum]
    if not (conclusion.is_wrong and others):
        return conclusion
    return conclusion.with_note(
        f"Reference got another batch on {name_ranks(others)} than on rank {judge.rank}, whose "
        "batch it uses: give it the whole batch on every rank."
    )


def _plain(tensor: Tensor) -> Tensor:
    """On CPU. Copying also waits for a tensor that an asynchronous collective is filling."""
    if type(tensor) is Tensor:
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


IN_FLIGHT = 32 << 20
"""Bounds the device memory of one collective, and roughly what the judge buffers at a time."""


class Exchange(Peers):
    """Moves tensors to the first member, which judges them.

    They travel as bytes through `all_gather` alone, 32 MiB at a time, so a small model takes three
    collectives and the backend needs no send, no CPU support and no float64.
    """

    @property
    def is_judge(self) -> bool:
        return self.rank == self.members[0]

    def collect(
        self, pieces: Sequence[Piece], own: Mapping[Piece, Tensor]
    ) -> Iterator[dict[Piece, Tensor]]:
        """On the judge, the pieces of one tensor after another. Every rank must exhaust it."""
        judge = self.members[0]
        for tensors in _rounds(pieces):
            travelling = [piece for group in tensors for piece in group if piece.rank != judge]
            arrived = self._send_to_judge(travelling, own)
            for group in tensors if self.is_judge else ():
                yield {
                    piece: torch.zeros(piece.shape, dtype=piece.dtype, device="cpu")
                    if piece.absent
                    else (own[piece] if piece.rank == judge else arrived[piece])
                    for piece in group
                }

    def _send_to_judge(
        self, pieces: Sequence[Piece], own: Mapping[Piece, Tensor]
    ) -> dict[Piece, Tensor]:
        starts, ends = {}, dict.fromkeys(self.members, 0)
        for piece in pieces:
            starts[piece] = ends[piece.rank]
            ends[piece.rank] += aligned(piece.nbytes)

        def slot(buffer: Tensor, piece: Piece) -> Tensor:
            return buffer[starts[piece] :][: piece.nbytes].view(piece.dtype).view(piece.shape)

        outgoing = _bytes(ends[self.rank])
        for piece in pieces:
            if piece.rank == self.rank and not piece.absent:
                slot(outgoing, piece).copy_(own[piece])
        incoming = {rank: _bytes(end) for rank, end in ends.items() if self.is_judge}
        step, longest = aligned(IN_FLIGHT // self.size), max(ends.values())
        for start in range(0, longest, step):
            length = min(step, longest - start)
            parts = self.all_gather(outgoing[start : start + length], length)
            for buffer, part in zip(incoming.values(), parts, strict=False):
                window = buffer[start : start + length]
                window.copy_(part[: len(window)])
        return {p: slot(incoming[p.rank], p) for p in pieces if incoming and not p.absent}


def _rounds(pieces: Sequence[Piece]) -> Iterator[list[list[Piece]]]:
    """Groups of whole tensors, each large enough to be worth a collective."""
    by_name: dict[str, list[Piece]] = {}
    for piece in pieces:
        by_name.setdefault(piece.name, []).append(piece)
    tensors, size = [], 0
    for group in by_name.values():
        tensors.append(group)
        size += sum(piece.nbytes for piece in group)
        if size >= IN_FLIGHT:
            yield tensors
            tensors, size = [], 0
    yield tensors


def _bytes(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.uint8, device="cpu")
