import pytest
from samples import loss_fn, make_batch, make_model, shards
from tinyshard import ShardedMLP, load, save

from pytest_distparallel.parity import Reference

pytestmark = pytest.mark.world(4)


@pytest.fixture(scope="module")
def checkpoint(world, dist_tmp_path_factory):
    folder = dist_tmp_path_factory.mktemp("checkpoint")
    save(ShardedMLP(make_model(world), world.group), folder)
    return folder


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_model_saved_on_four_ranks_loads_on(world, checkpoint, ranks):
    if small := world.subworld(ranks):
        batch = make_batch(small)
        reference = Reference(make_model(small), batch, loss_fn, group=small)

        model = load(checkpoint, small.group).to(small.device)
        loss = loss_fn(model, batch)
        loss.backward()

        reference.assert_matches(model, loss, shards=shards(small.group))
