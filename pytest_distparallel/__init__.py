"""Run ordinary pytest tests on every rank of a distributed PyTorch world."""

from pytest_distparallel.outcomes import WrongResult, unsupported
from pytest_distparallel.world import World

__all__ = ["World", "WrongResult", "unsupported"]
