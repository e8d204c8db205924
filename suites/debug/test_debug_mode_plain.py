"""DebugMode on plain tensors: what it records, where it nests, and how two runs are compared."""

import pytest
import torch

from pytest_distparallel.suites.debug.internals import FakeTensorMode, TorchDispatchMode
from pytest_distparallel.suites.debug.traces import named, parse
from pytest_distparallel.suites.tensor_parallel.modules import make_input, make_mlp

pytestmark = pytest.mark.world(1)


@pytest.fixture
def x(world):
    return torch.randn(2, 3).to(world.device)


def test_real_tensors(debug_mode, expecttest, x):
    with debug_mode(record_output=False) as mode:
        result = torch.mm(x.sin(), x.t())

    expecttest.assert_expected_inline(
        mode.debug_string(),
        """\
    aten::sin(t: f32[2, 3])
    aten::t(t: f32[2, 3])
    aten::mm(t: f32[2, 3], t: f32[3, 2])""",
    )
    assert torch.equal(result, torch.mm(x.sin(), x.t()))


@pytest.mark.parametrize("asked", [False, True])
def test_fake_tensors_are_recorded_if_asked_and_labelled(debug_mode, x, asked):
    fake = FakeTensorMode().from_tensor(x)

    with debug_mode(record_faketensor=asked) as mode:
        fake.sin()

    calls = named(mode.debug_string(), "aten::sin")
    assert [call.line.startswith("aten::sin(ft: f32[2, 3])") for call in calls] == [True] * asked


def test_chosen_attributes_are_shown_and_arguments_can_be_kept(debug_mode, x):
    x.shown, x.hidden = "yes", "no"

    with debug_mode(record_tensor_attributes=["shown"], store_original_args=True) as mode:
        x.sin()

    assert "aten::sin(t: f32[2, 3]{shown=yes})" in mode.debug_string()
    assert mode.logs[0].args[0] is x


class SineToCosine(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        sine = operator is torch.ops.aten.sin.default
        return (torch.cos if sine else operator)(*args, **(kwargs or {}))


@pytest.mark.parametrize(("place", "seen"), [("inside", "aten::sin"), ("outside", "aten::cos")])
def test_it_nests_with_another_dispatch_mode(debug_mode, x, place, seen):
    mode = debug_mode()
    outer, inner = (SineToCosine(), mode) if place == "inside" else (mode, SineToCosine())

    with outer, inner:
        result = x.sin()

    assert [call.name for call in parse(mode.debug_string())] == [seen]
    assert torch.equal(result, x.cos())


def test_cond_is_recorded(debug_mode, x):
    predicate = torch.tensor(False, device=x.device)

    with debug_mode() as mode:
        result = torch.ops.higher_order.cond(predicate, torch.sin, torch.cos, (x,))

    assert len(named(mode.debug_string(), "higher_order.cond")) == 1
    assert torch.equal(result, x.cos())


def test_compiled_code_still_runs_and_is_not_recompiled(debug_mode, x):
    events = []

    def backend(graph, _):
        events.append("compiled")
        return lambda *inputs: events.append("ran") or graph(*inputs)

    compiled = torch.compile(lambda x: x.sin().cos(), backend=backend)
    compiled(x)
    with debug_mode():
        result = compiled(x)

    assert events == ["compiled", "ran", "ran"]
    assert torch.equal(result, x.sin().cos())


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
def test_modules_nest_and_backward_operators_point_to_forward_source(world, debug_mode):
    model, x = make_mlp(world), make_input(world)

    with debug_mode(record_nn_module=True, record_stack_trace=True) as mode:
        model(x).sum().backward()

    products = named(mode.debug_string(show_stack_trace=False), "aten::addmm")
    assert [call.callers for call in products] == [
        ("[nn.Mod] MLP", "[nn.Mod] MLP.up"),
        ("[nn.Mod] MLP", "[nn.Mod] MLP.down"),
    ]
    (backward,) = [call for call in mode.logs if str(call).startswith("aten::gelu_backward")]
    assert "F.gelu(" in backward.fwd_stack_trace


@pytest.fixture
def hashed(world, debug_mode):
    """Runs a function and returns its log, with a hash of each result."""
    world.require("float64")

    def run(function):
        with debug_mode() as mode, debug_mode.log_tensor_hashes():
            function()
        return mode.logs

    return run


def test_hashes_flag_the_operators_that_a_change_reaches(debug_mode, hashed, x):
    def run(y):
        return hashed(lambda: x.sin() * y.exp())

    assert debug_mode.check_hash_mismatches(run(x), run(x.clone())) == []
    mismatches = debug_mode.check_hash_mismatches(run(x), run(x + 1))
    assert [mismatch["call"] for mismatch in mismatches] == ["aten::exp", "aten::mul.Tensor"]


def test_runs_of_different_structure_cannot_be_compared(debug_mode, hashed, x):
    with pytest.raises(ValueError, match="Operators don't match"):
        debug_mode.check_hash_mismatches(hashed(x.sin), hashed(x.cos))
    with pytest.raises(ValueError, match="lengths don't match"):
        debug_mode.check_hash_mismatches(hashed(x.sin), hashed(lambda: x.sin().cos()))
