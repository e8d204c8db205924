"""Races of streams, the allocator and the host fail with their lines, and nothing else does."""

import re
import signal
from pathlib import Path

import pytest
from inner_run import EXHAUSTIVE, Project, marked_lines
from needs import TORCH_RELEASE, needs_sim
from packaging.version import Version

pytestmark = needs_sim

RACE, FREE, HOST, DEVICE = "[stream-race]", "[early-free]", "[host-race]", "[other-device]"
MAIN_WAITS, SIDE_WAITS = "default.wait_stream(side)", "side.wait_stream(default)"
FINDINGS = {
    "test_prefetch": f'copy to the device, on the stream "side"...read it in sum...{MAIN_WAITS}',
    "test_side_stream_starts_early": f'"side" was made here...{SIDE_WAITS}...{RACE}',
    "test_input_overwritten": f"read float32[8] in sum...wrote it in zero_...{RACE}",
    "test_event_recorded_too_soon": RACE,
    "test_host_waits_for_the_wrong_stream": RACE,
    "test_parts_of_a_bucket": f"float32[4]...{RACE}",
    "test_columns": f"float32[12]...{RACE}",
    "test_synchronous_call_on_a_side_stream": f'all_reduce, on the stream "side"...{MAIN_WAITS}',
    "test_wait_on_the_wrong_stream": f"all_reduce, on the default stream...{SIDE_WAITS}",
    "test_call_before_its_input": f"all_reduce, launched from the default stream...{RACE}",
    "test_gradient_of_the_backward_pass": f"in the backward pass...{RACE}",
    "test_running_statistics": f"wrote float32[4] in native_batch_norm...{RACE}",
    "test_kernel_that_spares_the_host": RACE,
    "test_on_another_thread": RACE,
    "test_result_of_a_functional_call": "started all_reduce #1...[read-before-wait]",
    "test_freed": f"and freed it...a new float32[8]...tensor.record_stream(side)...{FREE}",
    "test_freed_by_a_resize": FREE,
    "test_prefetched_batch_freed": f"tensor.record_stream(default)...{FREE}",
    "test_freed_after_a_synchronous_call": f"in all_reduce...{FREE}",
    "test_resized_in_flight": "changed its buffer in resize_...[changed-in-flight]",
    "test_new_memory_filled_aside": f"{SIDE_WAITS} after the allocation...{FREE}",
    "test_offload_read": f"read the target...in sum, on the host...synchronize()...{HOST}",
    "test_offload_read_as_a_list": f"in tolist...{HOST}",
    "test_offload_saved": f"in pickling...{HOST}",
    "test_offload_read_as_an_array": f"in numpy...{HOST}",
    "test_offload_read_through_an_earlier_array": f"used it in numpy or C code...{HOST}",
    "test_only_a_stream_waits_for_the_offload": HOST,
    "test_source_refilled": f"wrote the source...in zero_...{HOST}",
    "test_source_refilled_through_an_array": f"by the time that the host waited...{HOST}",
    "test_loaded_where_it_was_saved": f"rank 1 allocated on...rank 0's...map_location...{DEVICE}",
    "test_tensor_in_an_object": f"move it to the CPU first...{DEVICE}",
    "test_thread_allocates": f'on thread "reader"...starts on device 0...{DEVICE}',
    "test_thread_pins": f"rank 1 pinned memory...{DEVICE}",
    "test_thread_starts_a_loader": f"rank 1 pinned memory...{DEVICE}",
    "test_devices_shared_out_anew": DEVICE,
}
# sim/README.md lists them.
IN_TORCH = {
    "test_power_sgd[True]": f"powerSGD_hook.py...{FREE}",
    "test_ddp_with_mixed_precision": f"torch/nn/parallel/distributed.py...{RACE}",
    "test_async_save[threaded]": f"in a copy to the host...staging.py...{RACE}",
}

if Version(TORCH_RELEASE) < Version("2.15"):
    IN_TORCH["test_fsdp1_offloaded_and_not_sharded"] = f"_flat_param.py...{FREE}"


def run_scenarios(factory, scenarios, *options):
    project = Project(factory.mktemp("streams"))
    project.copy(*scenarios)
    return project.run("--dist-world-size=2", "--tb=short", "--show-capture=no", *options)


@pytest.fixture(scope="module", params=["sim", "sim:cuda", "sim:xpu"])
def mistakes(request, tmp_path_factory):
    return run_scenarios(tmp_path_factory, ["stream_mistakes"], f"--dist-device={request.param}")


def assert_tells(case, parts):
    assert case.outcome == "failed"
    pattern = ".*".join(map(re.escape, parts.split("...")))
    assert re.search(pattern, " ".join(case.text.split())), case.text


def not_passed(run):
    return {name for name, outcome in run.outcomes.items() if outcome not in ("passed", "skipped")}


@pytest.mark.parametrize("test", FINDINGS)
def test_a_mistake_fails_with_its_lines(mistakes, test):
    assert_tells(case := mistakes.cases[f"{test}[faulty]"], FINDINGS[test])
    places = list(marked_lines("stream_mistakes", test))
    assert places and all(place in case.text for place in places), case.text


def test_each_twin_passes(mistakes):
    assert not_passed(mistakes) == {f"{test}[faulty]" for test in FINDINGS}
    assert "skipped" not in mistakes.outcomes.values()


def test_the_docs_show_real_output(mistakes):
    def without_numbers(text):
        return re.sub(r" +", " ", re.sub(r"\.py:\d+|(cuda|xpu|sim):", "", text))

    page = (Path(__file__).parents[2] / "docs/failures.md").read_text()
    section = page.partition("\n## Streams and devices\n")[2].partition("\n## ")[0]
    shown = re.findall(r"^```text\n(.*?)^```", section, re.M | re.S)
    assert shown
    assert all(without_numbers(text) in without_numbers(mistakes.output) for text in shown)


@pytest.mark.parametrize(
    "device", ["sim:cuda", *(pytest.param(each, marks=EXHAUSTIVE) for each in ("sim", "sim:xpu"))]
)
def test_only_torchs_real_races_fail_in_right_programs(tmp_path_factory, device):
    run = run_scenarios(tmp_path_factory, ["within_the_streams"], f"--dist-device={device}")
    assert not_passed(run) == set(IN_TORCH)
    assert list(run.outcomes.values()).count("skipped") == (device != "sim:cuda")
    for test, parts in IN_TORCH.items():
        assert_tells(run.cases[test], parts)


def test_generated_programs_agree_with_a_model_of_every_order(tmp_path_factory):
    options = "--dist-device=sim", "--dist-checks=off"
    run = run_scenarios(tmp_path_factory, ["generated_streams"], *options)
    assert list(run.outcomes.values()) == ["passed"]


CHOSEN = {
    "test_prefetch": "stream-race",
    "test_freed": "early-free",
    "test_offload_read_through_an_earlier_array": "host-race",
    "test_thread_pins": "other-device",
}


@pytest.mark.parametrize(
    ("option", "failing"),
    [
        ("--dist-checks=default", ["stream-race", "early-free", "host-race"]),
        ("--dist-checks=off", []),
        ("--dist-allow=stream-race,other-device", ["early-free", "host-race"]),
        ("--dist-allow=early-free,host-race", ["stream-race", "other-device"]),
    ],
)
def test_levels_and_allow(tmp_path_factory, option, failing):
    tests = [f"test_stream_mistakes.py::{test}[faulty]" for test in CHOSEN]
    run = run_scenarios(tmp_path_factory, ["stream_mistakes"], "--dist-device=sim", option, *tests)
    assert not_passed(run) == {f"{test}[faulty]" for test in CHOSEN if CHOSEN[test] in failing}
    assert len(run.cases) == len(CHOSEN)


@pytest.mark.slow
def test_findings_of_spawned_ranks_arrive(tmp_path_factory):
    tests = [f"test_stream_mistakes.py::{test}[faulty]" for test in CHOSEN]
    options = "--dist-device=sim", "--dist-start-method=forkserver"
    cases = run_scenarios(tmp_path_factory, ["stream_mistakes"], *options, *tests).cases
    assert all(f"[{rule}]" in cases[f"{test}[faulty]"].text for test, rule in CHOSEN.items())


def test_adopted_workers_are_checked(project):
    project.write(
        test_it="""
            import torch, torch.multiprocessing as mp

            def work(rank):
                torch.cuda.set_device(rank)
                torch.ones(1, device="cuda:0")
                with torch.cuda.stream(torch.cuda.Stream()):
                    x = torch.ones(1, device="cuda")
                x.sum()

            def test_it():
                mp.spawn(work, nprocs=2)
        """
    )
    case = project.run("--dist-device=sim:cuda", "--dist-adopt").cases["test_it"]
    assert_tells(case, f"test_it.py:8...test_it.py:9...{RACE}...test_it.py:6...{DEVICE}")


ORDINARY = """
    import pytest, torch

    def prefetch():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            return torch.ones(4, device="cuda"), side

    @pytest.fixture
    def total():
        return prefetch()[0].sum()

    def test_race():
        prefetch()[0].sum()

    def test_race_and_its_consequence():
        assert prefetch()[0].sum() == 0

    def test_race_in_a_fixture(total): pass

    def test_right_and_leaves_work_behind():
        global left
        left, side = prefetch()

    def test_tests_follow_one_another():
        assert left.sum() == 4

    def test_two_devices():
        x = torch.ones(4, device="cuda:0") * 2
        assert x.to("cuda:1").sum() == 8

    @pytest.mark.world(2)
    def test_on_ranks():
        gloo = torch.distributed.new_group(backend="gloo")
        torch.distributed.all_reduce(prefetch()[0], group=gloo)
"""


def test_an_ordinary_test_is_checked_too(project):
    project.write(test_it=ORDINARY)
    run = project.run("--dist-device=sim:cuda")
    expected = ["failed", "failed", "error", "passed", "passed", "passed", "failed"]
    assert list(run.outcomes.values()) == expected
    assert_tells(run.cases["test_race"], f"test_it.py:6...test_it.py:13...{RACE}")
    assert_tells(run.cases["test_race_and_its_consequence"], f"== 0...{RACE}")
    assert run.cases["test_on_ranks"].text.count(RACE) == 1
    assert "rank" not in run.cases["test_race"].text
    allowed = project.run("--dist-device=sim:cuda", "--dist-allow=stream-race", "-k", "not conseq")
    assert set(allowed.outcomes.values()) == {"passed"}


def test_a_crash_is_still_one_while_pages_are_guarded(project):
    project.write(
        test_it="""
            import ctypes, torch

            def test_it(world):
                host = torch.ones(4, device=world.device).to("cpu", non_blocking=True)
                world.rank or ctypes.string_at(1)
        """
    )
    text = project.run("--dist-device=sim", "--dist-world-size=2").cases["test_it"].text
    assert signal.SIGSEGV.name in text and "test_it.py:6" in text
