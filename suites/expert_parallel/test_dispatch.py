"""Every token reaches its expert and comes back to its place, and so does its gradient."""

from functools import partial

import pytest
import torch

from pytest_distparallel.suites.expert_parallel.dispatch import dispatch
from pytest_distparallel.suites.expert_parallel.meshes import make_meshes
from pytest_distparallel.suites.expert_parallel.sharding import own_indices

ROUTES = {
    "scattered": lambda rank, count: [(rank + place**2) % count for place in range(7 + rank)],
    "all_to_the_last_expert": lambda rank, count: [count - 1] * 5,
    "first_rank_sends_nothing": lambda rank, count: [*reversed(range(count))] * rank,
    "no_tokens_at_all": lambda rank, count: [],
}


@pytest.mark.parametrize("route", ROUTES)
def test_tokens_and_gradients_come_back(world, route):
    """Each expert multiplies by a number of its own, so a result shows where it has been."""
    ep, count = make_meshes(world).ep, 2 * world.size
    own = [partial(torch.mul, other=index + 2) for index in own_indices(count, ep)]
    chosen = torch.tensor(ROUTES[route](world.rank, count), dtype=torch.long, device=world.device)
    values = torch.arange(3.0 * len(chosen), device=world.device).view(-1, 3) + 1000 * world.rank
    tokens = values.clone().requires_grad_()

    results = dispatch(own, tokens, chosen, ep.get_group())
    results.backward(-values)

    expected = values * (chosen[:, None] + 2)
    torch.testing.assert_close((results, tokens.grad), (expected, -expected), rtol=0, atol=0)
