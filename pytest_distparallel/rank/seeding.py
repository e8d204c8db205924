"""Gives a rank its own seeds, and tells which of them a test has relied on."""

from __future__ import annotations

from collections.abc import Collection

import pytest

from pytest_distparallel.compat.torch_originals import torch
from pytest_distparallel.integrations import randomly
from pytest_distparallel.protocol.specs import RankSpec
from pytest_distparallel.rank import seeds, variation
from pytest_distparallel.rank.random_streams import RandomStreams


class Seeding:
    def __init__(
        self, config: pytest.Config, spec: RankSpec, device: torch.device, seeded: Collection[str]
    ) -> None:
        """`seeded` are the generators that the suite has seeded as it loaded."""
        self._device = device
        if spec.variation is None:
            randomly.differ_by_rank(config, spec.rank)
        else:
            randomly.leave_seeds_alone(config)
        value = variation.random_seed(spec.variation, spec.rank)
        ours = seeds.seed_the_rest(value, seeded, device)
        self.watch_draws_from(value)

        def seed_for(fixture: object) -> int:
            return variation.random_seed((spec.variation, fixture), spec.rank)

        self.streams = RandomStreams(device, ours, seed_for) if spec.reset_between_tests else None

    def watch_draws_from(self, seed: int) -> None:
        self._watch = seeds.DrawWatch(seed, self._device)

    def unseeded(self, may_ask_device: bool) -> list[str]:
        """The generators that have been drawn from, with no seed of the user's."""
        earlier = self.streams.drawn_by_fixtures if self.streams else ()
        names = {seeds.TORCH if name == seeds.DEVICE else name for name in earlier}
        return sorted(names.union(self._watch.unseeded(may_ask_device)))
