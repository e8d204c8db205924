"""How a forked rank sheds what belongs to the controller."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NoReturn

import pytest

from pytest_distparallel.integrations import coverage
from pytest_distparallel.internals import of_pytest, of_python, of_torch
from pytest_distparallel.rank import late_imports
from pytest_distparallel.rank.link import Descriptors, Link
from pytest_distparallel.rank.open_files import OpenFile, reopen
from pytest_distparallel.rank.parameter_order import OrderAnnouncer
from pytest_distparallel.rank.serving import serve
from pytest_distparallel.wire.rank_variables import Torchrun
from pytest_distparallel.wire.specs import RankSpec


def warm_up() -> None:
    """In the host: fill the caches that every new rank would otherwise fill for itself."""
    of_torch.look_up_operators()
    of_torch.library_for("c10d")


def run_forked(
    session: pytest.Session,
    tests: Mapping[str, pytest.Item],
    being_read: Sequence[OpenFile],
    spec: RankSpec,
    descriptors: Descriptors,
    host: int,
) -> NoReturn:
    under_torchrun = Torchrun.detect() is not None
    link = Link(spec, descriptors, host)
    reopen(being_read)
    of_python.forget_exit_handlers()
    of_pytest.abandon_capture(session.config)
    if under_torchrun:
        # Each of its processes collected for itself.
        session.config.pluginmanager.register(OrderAnnouncer(session.config, session.items, link))
    if spec.rank == 0:
        late_imports.announce_to(link.send)
    serve(session, tests, spec, link, coverage.start(spec.coverage))
