"""Whether two views share memory, against a count of their elements."""

import random

import torch

from pytest_distparallel.comms.regions import Region


def view_of(base, draw):
    view = base.permute(draw.sample(range(3), 3))
    starts = [draw.randrange(size) for size in view.shape]
    view = view[tuple(slice(s, s + draw.randint(1, 6), draw.randint(1, 3)) for s in starts)]
    return view.unsqueeze(0).expand(2, *view.shape) if draw.random() < 0.2 else view


def test_views_overlap_exactly_if_they_share_an_element():
    base, draw, answers = torch.arange(120).view(4, 5, 6), random.Random(0), set()
    for _ in range(3000):
        one, other = view_of(base, draw), view_of(base, draw)
        shares = bool(torch.isin(one.flatten(), other.flatten()).any())
        assert Region.of(one).overlaps(Region.of(other)) == shares
        answers.add(shares)
    assert answers == {True, False}
