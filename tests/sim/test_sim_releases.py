"""simccl, and the rules on CPU, follow the NCCL backend of the installed release."""

import re
import subprocess
import sys

import pytest
from inner_run import Project, marked_lines
from needs import TORCH_RELEASE, needs_sim

from pytest_distparallel import devices

RELEASE = tuple(map(int, TORCH_RELEASE.split(".")))
SWITCH = "TORCH_DIST_USE_NCCL2"
# Each backend that this release has, with the value of the switch that chooses it.
BACKENDS = {"new": ""} if RELEASE >= (2, 15) else {"old": ""}
BACKENDS |= {(2, 14): {"new": "1"}, (2, 15): {"old": "0"}}.get(RELEASE, {})

STRIDED = "a tensor that is not contiguous", "Tensors must be contiguous"
MIXED = "differ in memory format", "assert False"
# From 2.14 on, gloo and both of NCCL's backends refuse it.
UNEVEN = ("RuntimeError.*divi", "dim 0 does not divide") if RELEASE >= (2, 14) else None
# For the old backend and the new: what the rules say, and what simccl does with no rule to help.
CALLS = {
    "test_one_image": (STRIDED, STRIDED),
    "test_channels_last_on_both_sides": (None, None),
    "test_channels_last_into_a_plain_whole": (MIXED, MIXED),
    "test_channels_last_into_a_plain_list": (None, MIXED),
    "test_channels_last_gathered_into_a_plain_list": (MIXED, MIXED),
    "test_reduce_scatter_with_channels_last": (("never writes it", "assert False"), None),
    "test_all_gather_into_columns": (None, STRIDED),
    "test_reduce_scatter_from_columns": (None, STRIDED),
    "test_first_dimension_does_not_divide": (UNEVEN, UNEVEN),
    "test_transposed_in_a_coalesced_call": (None, STRIDED),
    "test_int16": (("no such dtype", "TypeError.*Short"), ("no such dtype", "RuntimeError.*Short")),
}
DEADLOCK = "^deadlock: no rank can proceed.*recv #"
FORMATS = "the memory format of a transfer.*with channels last"
GROUPS = {
    "test_batch": (None, None),
    "test_group_of_some_ranks": (None, None),
    "test_future_of_the_result[False]": (None, None),
    "test_future_of_the_result[True]": (None, None),
    "test_transposed_at_both_ends": (None, "Tensors must be contiguous"),
    "test_channels_last_at_one_end": (FORMATS, FORMATS),
    "test_a_transfer_in_a_batch_has_a_work": ("assert False", None),
    "test_a_refused_batch_is_closed[dtype]": ("assert tensor.False", None),
    "test_a_refused_batch_is_closed[strides]": ("assert tensor.False", None),
    "test_a_group_binds_itself": ("assert None ==", "assert None ==" * (RELEASE < (2, 15))),
    "test_a_barrier_ignores_the_current_device": (None, None),
    "test_devices_in_another_order": (None, "Expected tensor on sim" * (RELEASE >= (2, 15))),
    "test_ring": (DEADLOCK, DEADLOCK),
    "test_ring_of_pairs_that_have_met": (None, DEADLOCK),
}


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


def run_scenario(factory, backend, scenario, *options):
    project = Project(factory.mktemp(scenario))
    project.copy(scenario)
    options = ("--dist-timeout=60", "--dist-stall=0.2", "--tb=short", *options)
    return project.run(*options, env={SWITCH: BACKENDS[backend]})


def assert_fares(case, pattern):
    assert case.outcome == ("failed" if pattern else "passed"), case.text
    assert re.search(pattern or "", case.text or "", re.DOTALL), case.text


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, backend):
    options = ("--dist-device=cpu", "--dist-checks=all", "--dist-world-size=2")
    return run_scenario(tmp_path_factory, backend, "device_releases", *options)


@pytest.fixture(scope="module")
def on_sim(tmp_path_factory, backend):
    options = ("--dist-device=sim", "--dist-checks=default", "--dist-world-size=2")
    return run_scenario(tmp_path_factory, backend, "device_releases", *options)


@pytest.fixture(scope="module")
def groups(tmp_path_factory, backend):
    options = ("--dist-device=sim", "--dist-world-size=3")
    return run_scenario(tmp_path_factory, backend, "device_groups", *options)


@pytest.mark.parametrize("test", CALLS)
def test_the_rules_find_on_cpu_what_this_backend_gets_wrong(on_cpu, backend, test):
    expected = CALLS[test][backend == "new"]
    assert_fares(on_cpu.cases[test], expected and expected[0])
    for place in marked_lines("device_releases", test) if expected else ():
        assert place in on_cpu.cases[test].text


@needs_sim
@pytest.mark.parametrize("test", CALLS)
def test_simccl_gets_the_same_calls_wrong(on_sim, backend, test):
    expected = CALLS[test][backend == "new"]
    assert_fares(on_sim.cases[test], expected and expected[1])


@needs_sim
@pytest.mark.parametrize("test", GROUPS)
def test_groups_and_batches(groups, backend, test):
    assert_fares(groups.cases[test], GROUPS[test][backend == "new"])


@needs_sim
def test_the_header_says_if_the_switch_has_overridden_the_release(groups, backend):
    name = {"": "simccl", "0": "simccl-legacy", "1": "simccl2"}[BACKENDS[backend]]
    assert f"backend {name}," in groups.output


def test_torch_itself_chooses_as_we_do():
    program = f"""if True:
        import os, torch.distributed.distributed_c10d as c10d
        for value in ("", "0", "1"):
            os.environ["{SWITCH}"] = value
            getattr(c10d, "_register_builtin_nccl_backend", lambda: None)()
            plugin = c10d.Backend._plugins.get("NCCL")
            print(bool(plugin) and "nccl2" in plugin.creator_fn.__name__)
    """
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    ours = devices.Selection(devices.CPU, "gloo", 2, None, False, torch_version=TORCH_RELEASE)
    wanted = [str(ours.follows_rewrite({SWITCH: value})) for value in ("", "0", "1")]
    assert said.stdout.split() == wanted, said.stderr


@needs_sim
def test_devices_that_were_never_seeded_draw_different_numbers():
    """The plugin seeds every test, so this runs without it."""
    program = """if True:
        import torch
        from pytest_distparallel.sim.loading import load
        load("sim", lambda line: None)
        print(*(torch.rand(4, device=f"sim:{index}").tolist() for index in range(2)), sep="\\n")
    """
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert len(set(said.stdout.splitlines())) == 2, said.stderr
