"""DTensor's operator coverage tool traces a model into the operators that Inductor would see."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.debug.internals import decomposed_graphs
from pytest_distparallel.suites.tensor_parallel.modules import make_input, make_mlp

pytestmark = pytest.mark.world(1)
aten = torch.ops.aten


def operators(graph):
    return [node.target for node in graph.graph.nodes if node.op == "call_function"]


def test_an_mlp_gives_a_forward_and_a_backward_graph(world):
    model, x = make_mlp(world), make_input(world)
    reference = Reference(model, x, lambda model, x: model(x).sum())

    forward, backward = map(operators, decomposed_graphs(model, x))

    assert forward.count(aten.addmm.default) == 2
    assert backward.count(aten.mm.default) == 3  # The input needs no gradient.
    assert aten.erf.default in forward and aten.gelu.default not in forward
    reference.assert_matches(model)


def test_dtensor_has_a_rule_for_every_operator_of_an_mlp(world):
    for graph in decomposed_graphs(make_mlp(world), make_input(world)):
        shapes = [node.meta["val"].shape for node in graph.graph.find_nodes(op="placeholder")]
        plain = [torch.randn(shape).to(world.device) for shape in shapes]
        reference = Reference(nn.Identity(), plain, lambda _, inputs, run=graph: run(*inputs))

        outputs = graph(*(DTensor.from_local(x, world.mesh(tp=-1), [Shard(0)]) for x in plain))

        assert all(isinstance(output, DTensor) for output in outputs if output is not None)
        reference.assert_outputs_match([], outputs)
