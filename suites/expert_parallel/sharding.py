"""Expert parallelism for the GPT: each rank keeps a run of every layer's experts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from pytest_distparallel.suites.expert_parallel.dispatch import dispatch
from pytest_distparallel.suites.expert_parallel.meshes import Meshes
from pytest_distparallel.suites.gpt.experts import Expert, Mixture, StackedExperts, mixtures
from pytest_distparallel.suites.megatron.mappings import all_reduce


def shard(model: nn.Module, meshes: Meshes) -> None:
    """In place. Each rank then runs its own rows, so wrap the model for data parallelism too."""
    for mixture in mixtures(model):
        shard_experts(mixture, meshes.ep)
        count_whole_batch(mixture, meshes.batch)


def shard_experts(mixture: Mixture, ep: DeviceMesh) -> None:
    experts, kept = mixture.experts, own_indices(mixture.count, ep)
    own: Callable[[], list[Expert]]
    if isinstance(experts, StackedExperts):
        for name, stack in list(experts.named_parameters()):
            part = DTensor.from_local(own_part(stack, kept), ep, [Shard(0)])
            experts.register_parameter(name, nn.Parameter(part, stack.requires_grad))
        own = partial(experts.unstack, DTensor.to_local)
    else:
        # The places stay, so that an expert has the same name as in the whole model.
        for index in set(range(mixture.count)) - set(kept):
            experts.register_module(str(index), None)
        own = partial(list, tuple(experts.children()))

    def forward(tokens: Tensor, chosen: Tensor) -> Tensor:
        return dispatch(own(), tokens, chosen, ep.get_group())

    experts.forward = forward  # type: ignore[method-assign]


def own_indices(count: int, ep: DeviceMesh) -> range:
    share, rest = divmod(count, ep.size())
    if rest:
        raise ValueError(
            f"{ep.size()} ranks cannot share {count} experts equally: use a multiple of {ep.size()}"
        )
    return range(share * ep.get_local_rank(), share * (ep.get_local_rank() + 1))


def own_part(stack: Tensor, kept: range) -> Tensor:
    return stack.detach()[kept.start : kept.stop].clone()


def count_whole_batch(mixture: Mixture, batch: DeviceMesh) -> None:
    """Given the loads, the balancing loss is a sum over rows, so nothing else has to travel."""
    mixture.loads.register_forward_hook(lambda _, args, loads: all_reduce(loads, batch.get_group()))
