"""The sharded GPT under torch.compile gives the loss and gradients of the eager, unsharded one.

Blocks are compiled one by one, between tensor parallelism and FSDP2, whose hooks stay eager.
"""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial

from pytest_distparallel import unsupported
from pytest_distparallel.parity import Reference
from pytest_distparallel.suites.gpt.data import loss_fn, make_batch, token_loss
from pytest_distparallel.suites.gpt.model import GPTConfig, make_model
from pytest_distparallel.suites.gpt.sharding import shard

# Every rank repeats the compiler's work.
pytestmark = pytest.mark.world(2)


def what_inductor_lacks(device):
    from torch._inductor.utils import is_gpu
    from torch.utils._triton import has_triton

    if device.type != "cpu" and not (is_gpu(device.type) and has_triton()):
        return f"a code generator for {device.type}"
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "a C++ compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers"
    return None


def inductor_options(device):
    if device.type != "cpu":
        return {"compile_threads": 1}  # any more would start a pool of processes
    return {
        # Scalar kernels are quicker to build, and need no trial build for each instruction set.
        "cpp.vec_isa_ok": False,
        # They save most of each kernel's build, but torch hashes them with this program.
        "cpp_cache_precompile_headers": shutil.which("openssl") is not None,
    }


class Compiler:
    """Compiles blocks, and keeps the evidence that compiled code ran."""

    def __init__(self, backend, options, monkeypatch):
        from torch._inductor.output_code import CompiledFxGraph

        self.backend, self.options = backend, options
        self.output_nodes, self.inductor_passes = [], []
        run = CompiledFxGraph.__call__

        def recording(graph, inputs):
            self.inductor_passes.append("backward" if graph.fx_kwargs["is_backward"] else "forward")
            return run(graph, inputs)

        monkeypatch.setattr(CompiledFxGraph, "__call__", recording)

    def compile(self, block):
        compiled = torch.compile(block, backend=self.backend, options=self.options, fullgraph=True)
        compiled.register_forward_hook(
            lambda _, args, y: self.output_nodes.append(y.grad_fn.name())
        )
        return compiled

    def assert_one_block_ran_compiled(self):
        assert self.output_nodes == ["CompiledFunctionBackward"]
        assert self.inductor_passes == (
            ["forward", "backward"] if self.backend == "inductor" else []
        )


@pytest.fixture(params=["inductor", "aot_eager"])
def compiler(request, world, monkeypatch):
    lacking = what_inductor_lacks(world.device)
    if request.param == "inductor":
        if lacking:
            unsupported(f"Inductor needs {lacking}, so aot_eager runs instead")
        return Compiler("inductor", inductor_options(world.device), monkeypatch)
    if not lacking:
        pytest.skip("Inductor runs here, and does all that aot_eager does")
    return Compiler("aot_eager", None, monkeypatch)


def test_tensor_parallel_matches(world, compiler):
    config = GPTConfig.fitting(tp=world.size, layers=1)
    model, batch = make_model(config, world.device), make_batch(config, world.device)
    reference = Reference(model, batch, loss_fn)

    shard(model, world.mesh(tp=-1), sequence_parallel=True)
    model.blocks[0] = compiler.compile(model.blocks[0])
    loss = loss_fn(model, batch)
    loss.backward()

    compiler.assert_one_block_ran_compiled()
    reference.assert_matches(model, loss)


def test_fsdp2_matches(world, compiler):
    config, mesh = GPTConfig(layers=1), world.mesh(dp=-1)
    model, batch = make_model(config, world.device), make_batch(config, world.device, rows=4)
    reference = Reference(model, batch, loss_fn)

    model.blocks[0] = compiler.compile(model.blocks[0])
    for module in (model.blocks[0], model):
        fully_shard(module, mesh=mesh)
    own = batch.split(world.size)[world.rank]
    loss = token_loss(model(own.tokens), own.targets, batch.count / world.size)
    loss.backward()

    compiler.assert_one_block_ran_compiled()
    reference.assert_matches(model, loss, shards={"loss": (mesh, [Partial("avg")])})
