"""Run ordinary pytest tests on every rank of a distributed PyTorch world.

PYTEST_DONT_REWRITE: a spawned rank imports this package before pytest starts.
"""

from pytest_distparallel.devices import Device
from pytest_distparallel.outcomes import WrongResult, unsupported
from pytest_distparallel.world import World

__all__ = ["Device", "World", "WrongResult", "unsupported"]
