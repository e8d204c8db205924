"""The simulated device fails as a GPU does, and takes the plugin down an accelerator's paths."""

import ast
import re
from pathlib import Path

import pytest
from inner_run import Project, each_costly_start_method, marked_lines
from needs import IS_NCCL_REWRITTEN, needs_sim

SIM = "--dist-device=sim"
DEADLOCK = "deadlock: no rank can proceed"
MIXED = "on the same device"
CAUSES = {
    "test_positions_on_the_cpu": MIXED,
    "test_mask_on_the_cpu": MIXED,
    "test_attribute_that_is_no_buffer": MIXED,
    "test_layers_in_a_plain_list": MIXED,
    "test_accumulator_on_the_cpu": MIXED,
    "test_cpu_tensor_in_a_backward_pass": MIXED,
    "test_generator_of_the_cpu": "'sim' device type for generator",
    "test_numpy_of_a_device_tensor": "can't convert sim:. device type tensor to numpy",
    "test_product_of_integers": "not implemented for 'Long'",
    "test_index_error_is_caught_and_forgotten": "device-side assert triggered",
    "test_first_device_on_every_rank": (
        "Expected tensor on sim:1"
        if IS_NCCL_REWRITTEN
        else "not on device passed to init_process_group"
    ),
    "test_cpu_tensor_in_a_collective": "No backend type associated with device type cpu",
    "test_transposed_tensor_in_a_collective": "Tensors must be contiguous",
    "test_bitwise_reduction": "Cannot use ReduceOp.BOR",
    "test_int16_transfer": "data type .*for NCCL.*: Short",
    "test_receive_from_any_rank": "does not support recvAnysource",
    "test_messages_told_apart_by_their_tags": "assert 2 == 1",
    "test_every_rank_sends_first": f"{DEADLOCK}.*behind send #1.*in one batch_isend_irecv",
    "test_group_made_by_its_members_alone": f"{DEADLOCK}.*a split that needs all of ranks 0, 1",
}
STUCK = {
    "test_blocked_in_the_backward_pass": "behind all_reduce #2",
    "test_never_waited_for": "behind all_reduce #2",
    "test_opposite_orders": "rank 0 .*all_reduce #1 of group.*ranks 1-3 .*all_reduce #1 of group",
    "test_mesh_that_one_rank_omits": "ranks 0, 2, 3  wait in split_group",
    "test_mesh_group": "rank 2 .*all_reduce #1 of the tp group of ranks 2, 3",
    "test_ddp": "ranks 0, 2, 3 .*behind all_reduce",
    "test_ddp_with_a_hook": "ranks 0, 2, 3 .*behind all_reduce",
    "test_fsdp": "ranks 0, 2, 3 .*behind all_gather",
    "test_uneven_batches_from_a_loader_that_pins": "ranks 0, 2, 3 .*behind all_reduce #4",
}
BLOCKING = ["int", "truth", "format", "after_kernels", "mask", "copy_in", "copy_out", "event"]


def run_scenario(factory, scenario, *options, **keywords):
    project = Project(factory.mktemp(scenario))
    project.copy(scenario)
    return project.run("--dist-timeout=60", *options, **keywords)


def assert_fails(case, pattern, places):
    assert case.outcome == "failed"
    assert re.search(pattern, case.text, re.DOTALL), case.text
    assert places and all(place in case.text for place in places), case.text


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    options = (SIM, "--dist-world-size=2", "--dist-stall=0.2", "--tb=short")
    return run_scenario(tmp_path_factory, "device_mistakes", *options)


@pytest.fixture(scope="module")
def deadlocks(tmp_path_factory):
    options = (SIM, "--dist-world-size=4", "--dist-stall=0.2")
    return run_scenario(tmp_path_factory, "device_deadlocks", *options)


def test_the_cpu_notices_none_of_the_mistakes(tmp_path_factory):
    options = ("--dist-device=cpu", "--dist-world-size=2")
    outcomes = run_scenario(tmp_path_factory, "device_mistakes", *options).outcomes
    assert outcomes == {f"{n}[{twin}]": "passed" for n in CAUSES for twin in ("faulty", "fixed")}


@needs_sim
@pytest.mark.parametrize("name", CAUSES)
def test_a_mistake_fails_at_its_line_and_its_twin_passes(mistakes, name):
    places = list(marked_lines("device_mistakes", name))
    assert_fails(mistakes.cases[f"{name}[faulty]"], CAUSES[name], places)
    assert mistakes.outcomes[f"{name}[fixed]"] == "passed"


@needs_sim
@pytest.mark.parametrize("block", [*BLOCKING, "full_queue"])
def test_a_deadlock_is_diagnosed_whatever_line_blocks(deadlocks, block):
    source = Path(__file__).parents[1] / "scenarios/device_deadlocks.py"
    (line,) = [
        node.lineno
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.Constant) and node.value == block
    ]
    places = [*marked_lines("device_deadlocks", "test_omitted"), f"deadlocks.py:{line}"]
    pattern = f"^{DEADLOCK}.*behind all_reduce #2.*rank 1 +finished.*ranks 0, 2, 3  blocked at"
    assert_fails(deadlocks.cases[f"test_omitted[{block}]"], pattern, places)


@needs_sim
@pytest.mark.parametrize("name", STUCK)
def test_a_deadlock_is_diagnosed_whoever_made_the_call(deadlocks, name):
    places = list(marked_lines("device_deadlocks", name))
    assert_fails(deadlocks.cases[name], f"^{DEADLOCK}.*{STUCK[name]}", places)


@needs_sim
@pytest.mark.parametrize("occupation", ["sleeps", "computes", "polls"])
def test_a_busy_host_is_no_deadlock(deadlocks, occupation):
    assert deadlocks.outcomes[f"test_right_although_work_is_queued[{occupation}]"] == "passed"


@needs_sim
@each_costly_start_method
def test_no_test_sees_what_another_left_on_the_device(tmp_path_factory, method):
    options = (SIM, "--dist-world-size=4", f"--dist-start-method={method}")
    variables = {"CLOSES_BATCHES": "1" * IS_NCCL_REWRITTEN}
    run = run_scenario(tmp_path_factory, "device_state", *options, "-rP", env=variables)
    assert ("a refusal left the backend unusable" in run.output) != IS_NCCL_REWRITTEN
    outcomes = run.outcomes
    assert outcomes.pop("test_expected_device_assert") == "xfailed"
    assert list(outcomes.values()) == ["passed"] * 10


@needs_sim
def test_what_the_device_models(tmp_path_factory):
    outcomes = run_scenario(tmp_path_factory, "sim_features", SIM, "--dist-world-size=2").outcomes
    assert outcomes.pop("test_an_assert_in_a_queued_kernel_is_raised_later") == "xfailed"
    assert outcomes.pop("test_sampling_from_nans_is_an_assert") == "xfailed"
    assert outcomes.pop("test_two_ranks_on_one_device_are_refused") == "xfailed"
    assert list(outcomes.values()) == ["passed"] * 32


@needs_sim
def test_ranks_that_disagree_are_told_so(project):
    project.write(
        test_it="""
            import torch, torch.distributed as dist

            def test_sizes(world):
                dist.all_reduce(torch.ones(1 + world.rank, device=world.device))

            def test_larger_receive(world):
                x = torch.ones(1 + world.rank, device=world.device)
                (dist.recv if world.rank else dist.send)(x, 1 - world.rank)
        """
    )
    cases = project.run(SIM, "--dist-world-size=2").cases
    assert_fails(cases["test_sizes"], "ranks disagree on collective #1", ["test_it.py:5"])
    assert "a transfer of 8 bytes from rank 0" in cases["test_larger_receive"].text


@needs_sim
def test_the_gpt_is_right_when_every_kernel_behind_a_collective_is_queued(project):
    suites = ["tensor_parallel.test_gpt", "tensor_parallel.test_random", "hybrid.test_wrappers"]
    modules = [f"pytest_distparallel.suites.{name}" for name in suites]
    options = (SIM, "--dist-world-size=2", "--dist-strict", "-k", "not wrappers or 1F1B")
    run = project.run("--pyargs", *modules, *options, env={"SIM_LAUNCH_GRACE_MS": "0"})
    assert run.status == 0
    assert "skipped" not in run.outcomes.values()
