"""The steps that every check takes, on every rank alike.

Whatever goes wrong on one rank is carried to the others rather than raised, so that all make the
same collective calls and all end with the same conclusion.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pytest_distparallel.parity.conclusion import CannotCompare, Conclusion
from pytest_distparallel.parity.exchange import Exchange
from pytest_distparallel.parity.sharded.holding import Holding, Manifest
from pytest_distparallel.parity.sharded.layout import Piece, Restorers
from pytest_distparallel.parity.weakness import AllowWeak, Weakness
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
