"""What a backend promises of the order of one rank's calls. Every rule on races asks here.

The simulated device keeps that order itself, with its streams' (sim/csrc/races).
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    """Where a call stands in its backend's order."""

    # The calls of one queue run one after another, but for those of one batch.
    queue: str | None = None
    # A barrier with the same value is complete only once this call is.
    barrier: str | None = None
    is_barrier: bool = False
    # Whether it runs on one of the device's streams, so that a synchronize waits for it.
    is_on_device: bool = False
    # Whether the simulated backend runs it, and so watches its tensors.
    is_simulated: bool = False


def slot_of(
    name: str,
    lane: str,
    queue: str | None,
    is_on_device: bool,
    ends_in_wait: bool,
    is_simulated: bool,
) -> Slot:
    """`queue` is that of a backend which runs a group's calls in order, as NCCL does.

    gloo runs collectives on several threads, and its barrier first waits for the earlier ones. It
    keeps the order of the transfers in one lane, which a barrier knows nothing of.
    """
    if queue is not None:
        return Slot(queue, is_on_device=is_on_device, is_simulated=is_simulated)
    if name in ("send", "recv"):
        return Slot(lane, is_on_device=is_on_device)
    return Slot(None, None if ends_in_wait else lane, name == "barrier", is_on_device)


def starts_after(later: Slot, earlier: Slot) -> bool:
    """For calls of two batches, in this order: whether the later may use the other's tensors."""
    return later.queue is not None and later.queue == earlier.queue


def ends_after(later: Slot, earlier: Slot) -> bool:
    """The same: whether a wait for the later one is as good as one for the other."""
    return starts_after(later, earlier) or (later.is_barrier and later.barrier == earlier.barrier)
