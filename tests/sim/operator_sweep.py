"""Runs torch's own samples of each operator on the simulated device, against the CPU's values.

usage: DISTPARALLEL_SIM=cuda python operator_sweep.py SAMPLES DTYPE... > outcomes
Each line is `OPERATOR OUTCOME`. The operator is written first, so that a crash names it.
"""

import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_distparallel.sim.refusals import refusal_in

GPU = torch.accelerator.current_accelerator().type
# The fused kernels sum in another order than the CPU's.
REORDERED = {
    "nn.functional.multi_head_attention_forward",
    "nn.functional.scaled_dot_product_attention",
}


def moved(value, device):
    """With its strides and its place in its storage, of which some operators make use."""
    if isinstance(value, str | torch.device):
        return device if str(value) == "cpu" else value
    if value.layout != torch.strided or value.is_conj():
        return value.to(device)
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    part = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return part.detach().requires_grad_(value.requires_grad)


def results(op, sample, device, in_double=False):
    given = sample.input, sample.args, sample.kwargs
    if in_double:
        given = tree_map_only(
            torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, given
        )
    first, rest, keywords = given = tree_map_only(
        (torch.Tensor, str, torch.device), lambda value: moved(value, device), given
    )
    # The one argument that must stay on the CPU.
    if op.name == "tensor_split":
        rest = sample.args
    output = op(first, *rest, **keywords)
    tensors = [x for x in tree_leaves(output) if torch.is_tensor(x) and x.requires_grad]
    inputs = [x for x in tree_leaves(given) if torch.is_tensor(x) and x.requires_grad]
    if not tensors:
        return output, []
    ones = [torch.ones_like(x) for x in tensors]
    return output, torch.autograd.grad(tensors, inputs, ones, allow_unused=True)


class Draws(TorchDispatchMode):
    """Notes whether random numbers were drawn. The samples hide that by restoring the state."""

    happened = False

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        before = torch.get_rng_state()
        result = function(*arguments, **keywords or {})
        self.happened |= not torch.equal(before, torch.get_rng_state())
        return result


def is_arbitrary(op, sample):
    with Draws() as draws:
        results(op, sample, "cpu")
    return draws.happened or "empty" in op.name


def is_as_accurate(op, sample, found, expected):
    """Against float64. The two make their rounding errors at different places, hence the factor."""
    exact = results(op, sample, "cpu", in_double=True)
    for ours, cpus, truth in zip(*map(tree_leaves, (found, expected, exact)), strict=True):
        if truth is not None and truth.numel():
            rounding = torch.finfo(cpus.dtype).eps * truth.abs().max()
            if not (ours.cpu() - truth).abs().max() <= 4 * max(
                (cpus - truth).abs().max(), rounding
            ):
                return False
    return True


def shapes(values):
    return tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.dtype), values)


def one_line(error):
    return " ".join(str(error).split())[:200]


def outcome(op, dtype, count):
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = op.sample_inputs("cpu", dtype, requires_grad=trains and dtype.is_floating_point)
    compared = "untried"
    for sample in itertools.islice(samples, count):
        try:
            expected = results(op, sample, "cpu")
        except Exception:
            continue
        try:
            found = results(op, sample, GPU)
            torch.accelerator.synchronize()
        except Exception as error:
            return "refused" if refusal_in(error) else f"FAILED: {one_line(error)}"
        try:
            torch.testing.assert_close(found, expected, equal_nan=True, check_device=False)
            compared = "same"
        except AssertionError as error:
            if shapes(found) != shapes(expected):
                return f"DIFFERS: {one_line(error)}"
            if is_arbitrary(op, sample):
                compared = "arbitrary"
            elif op.name in REORDERED and is_as_accurate(op, sample, found, expected):
                compared = "same"
            else:
                return f"DIFFERS: {one_line(error)}"
    return compared


def blames_the_wrong_side(op, dtype, count):
    """Where the CPU lacks the dtype, that is our refusal only if CUDA has it."""
    # Sparse tensors, and operators that the CPU lacks altogether, are refused in any dtype.
    on_cpu = op.supported_dtypes("cpu")
    if dtype in on_cpu or not on_cpu or "sparse" in op.name:
        return False
    try:
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype), count))
    except RuntimeError:
        return False
    for sample in samples:
        try:
            results(op, sample, GPU)
        except Exception as error:
            return bool(refusal_in(error)) != (dtype in op.supported_dtypes("cuda"))
    return False


def main(count, *dtypes):
    warnings.simplefilter("ignore")
    for op, name in itertools.product(op_db, dtypes):
        dtype = getattr(torch, name)
        # torch's own Python picks by the device which of its steps it does in float32.
        if "linear_cross_entropy.chunked" in op.full_name and dtype.itemsize < 4:
            continue
        if dtype in op.supported_dtypes("cpu") & op.supported_dtypes("cuda"):
            print(f"{op.full_name}[{name}]", end=" ", flush=True)
            print(outcome(op, dtype, int(count)), flush=True)
        elif dtype == torch.bfloat16 and blames_the_wrong_side(op, dtype, int(count)):
            print(f"{op.full_name}[{name}] MISREPORTED", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
