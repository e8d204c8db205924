"""Say whether a sharded model computes what the unsharded one does. Needs torch, not pytest."""

from pytest_distparallel.compat import name_check

# Before the modules that import those names.
name_check.require(name_check.PARITY, ImportError)
# ruff: noqa: E402

from pytest_distparallel.parity.conclusion import CannotCompare, NearTieWarning, WeakCheckWarning
from pytest_distparallel.parity.reference import Reference
from pytest_distparallel.parity.sharded.declarations import Shards
from pytest_distparallel.parity.sharded.layout import Fused

__all__ = ["CannotCompare", "Fused", "NearTieWarning", "Reference", "Shards", "WeakCheckWarning"]
