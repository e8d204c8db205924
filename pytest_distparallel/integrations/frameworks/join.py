"""Brings the frameworks into a rank's world."""

from __future__ import annotations

from pytest_distparallel.compat.originals import functools
from pytest_distparallel.integrations.frameworks import accelerate, lightning
from pytest_distparallel.integrations.frameworks.observer import OBSERVER, Frameworks
from pytest_distparallel.protocol.specs import RankSpec


@functools.cache
def _watch() -> None:
    """Once, though a fork server's ranks inherit it."""
    accelerate.watch_accelerate()
    lightning.watch_lightning()


def bring_into_world(spec: RankSpec) -> Frameworks:
    """Not for another harness's worker, nor for a template that has no place."""
    if not spec.has_place:
        return Frameworks()
    OBSERVER.take_place(spec)
    _watch()
    return OBSERVER
