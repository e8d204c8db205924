from samples import loss_fn, make_batch, make_model, shards
from tinyshard import ShardedMLP, average_gradients

from pytest_distparallel.parity import Reference


def test_sharding_changes_neither_the_loss_nor_a_gradient(world):
    whole, batch = make_model(world), make_batch(world).requires_grad_()
    reference = Reference(whole, batch, loss_fn)

    model = ShardedMLP(whole, world.group)
    loss = loss_fn(model, batch)
    loss.backward()

    reference.assert_matches(model, loss, batch=batch, shards=shards(world.group))


def test_every_rank_gets_the_same_output(world):
    model = ShardedMLP(make_model(world), world.group)

    world.assert_same(model(make_batch(world)))


def test_a_pass_costs_one_all_reduce_each_way(world):
    model, batch = ShardedMLP(make_model(world), world.group), make_batch(world).requires_grad_()

    with world.record() as calls:
        loss_fn(model, batch).backward()

    assert [(call.op, call.shape) for call in calls] == [("all_reduce", batch.shape)] * 2


def test_averaged_gradients_are_those_of_the_whole_batch(world):
    model, batch = make_model(world), make_batch(world, rows=2 * world.size)
    reference = Reference(model, batch, loss_fn)

    loss_fn(model, batch.chunk(world.size)[world.rank]).backward()
    average_gradients(model, world.group)

    reference.assert_matches(model, replicated=True)


def test_averaging_sends_every_gradient_in_one_call(world):
    model = make_model(world)
    loss_fn(model, make_batch(world)).backward()

    with world.record() as calls:
        average_gradients(model, world.group)

    assert [call.nbytes for call in calls] == [sum(p.nbytes for p in model.parameters())]
