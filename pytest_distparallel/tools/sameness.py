"""`world.assert_same`. Ranks compare digests, and send values only to show a difference."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from pytest_distparallel.outcomes import WrongResult
from pytest_distparallel.tools.leaves import ORDER, Leaf, Role, leaves_of
from pytest_distparallel.tools.sharing import Peers
from pytest_distparallel.wording import excerpts, fold, name_ranks

# In elements: the most of a tensor that is ever sent.
_BLOCK = 1 << 18
_MISSING = "missing"


@dataclass(frozen=True)
class Summary:
    """What the other ranks learn of a leaf."""

    text: str
    role: Role = Role.OUTLINE
    shard: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    # One for each block of a tensor's values.
    digests: tuple[bytes, ...] = ()


def assert_same(peers: Peers, value: object) -> None:
    __tracebackhide__ = True
    # As a decorator, it would put a frame of torch's at the end of the failure.
    with torch.no_grad():
        _assert_same(peers, value)


def _assert_same(peers: Peers, value: object) -> None:
    __tracebackhide__ = True
    leaves: dict[str, Leaf] = {}

    def summarise() -> dict[str, Summary]:
        leaves.update(leaves_of(value, "value"))
        return {path: _summary(leaf) for path, leaf in leaves.items()}

    summaries = peers.open("world.assert_same", summarise)
    differing = differences(summaries)
    if not differing:
        if reason := why_nothing_was_compared(summaries):
            raise ValueError(f"world.assert_same had nothing to compare: {reason}")
        return
    path, ranks = next(iter(differing.items()))
    found = {rank: summaries[rank].get(path, Summary(_MISSING)) for rank in ranks}
    if len({summary.text for summary in found.values()}) > 1:
        where, rows = "", excerpts({rank: summary.text for rank, summary in found.items()})
    else:
        where, rows = _locate(peers, leaves.get(path), found)
    groups = fold(rows)
    names = [name_ranks(group) for group in groups.values()]
    lines = [f"{path} differs between {' and '.join(names)}{where}"]
    lines += [f"  {who:<{max(map(len, names))}}  {t}" for who, t in zip(names, groups, strict=True)]
    if others := [other for other in differing if other != path]:
        rest = f" and {len(others) - 1} more" if len(others) > 1 else ""
        lines.append(f"Also different: {others[0]}{rest}.")
    raise WrongResult("\n".join(lines))


def differences(summaries: Mapping[int, Mapping[str, Summary]]) -> dict[str, Sequence[int]]:
    """Each outermost path that differs, in order, with the ranks that were compared there."""
    found: dict[str, Sequence[int]] = {}
    for path in dict.fromkeys(path for each in summaries.values() for path in each):
        there = {rank: each.get(path, Summary(_MISSING)) for rank, each in summaries.items()}
        if path.endswith(ORDER):  # A plain dict equals an ordered one in any order.
            there = {rank: summary for rank, summary in there.items() if path in summaries[rank]}
        if len({summary.text for summary in there.values()}) > 1:
            found[path] = list(there)
            continue
        for ranks in fold({rank: summary.shard for rank, summary in there.items()}).values():
            if len({(there[rank].shape, there[rank].digests) for rank in ranks}) > 1:
                found.setdefault(path, ranks)
    return {path: ranks for path, ranks in found.items() if found.keys().isdisjoint(_holders(path))}


def why_nothing_was_compared(summaries: Mapping[int, Mapping[str, Summary]]) -> str | None:
    """For values that do not differ. A buffer or a step count cannot vouch for sharded weights."""
    if len(summaries) == 1:
        return None
    first = summaries[min(summaries)]
    roles = {path: summary.role for path, summary in first.items()}

    def has_copies(path: str) -> bool:
        shards = [each[path].shard for each in summaries.values() if math.prod(each[path].shape)]
        return len(set(shards)) < len(shards)

    for role in (Role.PARAMETER, Role.TENSOR):
        if paths := [path for path in roles if roles[path] is role]:
            apart = [path for path in paths if not has_copies(path)]
            if not apart or any(first[path].shape for path in set(paths) - set(apart)):
                return None
            return (
                f"no two ranks hold the same part of {apart[0]}"
                + (f" or of any other {role.name.lower()}" if len(apart) > 1 else "")
                + ". Check a sharded model with parity.Reference, or pass what should be replicated"
            )
    if Role.PLAIN in roles.values():
        return None
    return (
        "the value is empty, or holds only None beside its keys or the labels of its rows. "
        "If that is what you expect, assert it instead"
    )


def _holders(path: str) -> list[str]:
    return [path[:end] for end, letter in enumerate(path) if letter in ".[{"]


def _summary(leaf: Leaf) -> Summary:
    if leaf.values is None:
        return Summary(leaf.text, leaf.role)
    digests = (hashlib.sha256(_bits(block).data).digest()[:16] for block in _blocks(leaf.values))
    return Summary(leaf.text, leaf.role, leaf.shard, tuple(leaf.values.shape), tuple(digests))


def _blocks(values: Tensor) -> Sequence[Tensor]:
    return values.reshape(-1).split(_BLOCK)


def _on_cpu(block: Tensor) -> Tensor:
    # Copying also waits for a tensor that an asynchronous collective is filling.
    return torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block)


def _bits(block: Tensor) -> numpy.ndarray:
    """A row of bytes for each element, equal where the values are: all zeros, and all NaNs."""
    values = _on_cpu(block)
    parts = torch.view_as_real(values) if values.is_complex() else values
    if parts.is_floating_point() and parts.itemsize > 1:
        parts.add_(0.0).masked_fill_(parts.isnan(), math.nan)
    return values.view(torch.uint8).numpy().reshape(len(values), values.itemsize)


def _locate(
    peers: Peers, leaf: Leaf | None, found: Mapping[int, Summary]
) -> tuple[str, dict[int, str]]:
    """Collective. The first element at which tensors differ, and each rank's value of it."""
    first = found[min(found)]
    if any(summary.shape != first.shape for summary in found.values()):
        return "", {rank: f"a shard of shape {list(s.shape)}" for rank, s in found.items()}
    columns = zip(*(summary.digests for summary in found.values()), strict=True)
    number = next(n for n, digests in enumerate(columns) if len(set(digests)) > 1)
    own = None
    if leaf and leaf.values is not None and peers.rank in found:
        block = _on_cpu(_blocks(leaf.values)[number])
        own = _bits(block), block.dtype
    shared = zip(peers.members, peers.share(own), strict=True)
    blocks = {rank: each for rank, each in shared if each}
    bits, dtype = blocks[min(blocks)]
    unequal = numpy.any([(other != bits).any(axis=1) for other, _ in blocks.values()], axis=0)
    offset = int(unequal.argmax())
    index = [int(i) for i in numpy.unravel_index(number * _BLOCK + offset, first.shape)]
    where = f", first at {index}{' of their shard' * bool(first.shard)}" if index else ""
    if len(first.digests) == 1 and index:
        where += f" ({unequal.sum():,} of {len(unequal):,} elements)"
    values = {
        r: torch.from_numpy(b[offset].copy()).view(dtype).item() for r, (b, _) in blocks.items()
    }
    # Ranks that agree here may differ further on.
    return where, {rank: repr(value) for rank, value in values.items()}
