"""Each rule of communication fails its mistake on real ranks, and nothing that is right."""

import re
from pathlib import Path

import pytest
from inner_run import Project, marked_lines
from needs import needs_sim

from pytest_distparallel.verdict.rule_names import RULES

READ, CHANGED = "a result was read before its wait()", "a buffer was changed while"
BUFFERED, THREADS = "transfers rely on a send being buffered", "two threads use one group"
BY_DEFAULT = {
    "test_format": "the number format of a transfer...bfloat16[4]...float16[4]",
    "test_format_after_many_calls": "the number format of a transfer...send #2...int32[1]",
    "test_all_to_all_format": "the number format of all_to_all #1...bfloat16...float16",
    "test_splits": "the splits of all_to_all #1...expected float32[3]...sent float32[2]",
    "test_members": "the members of a new group...for rank 1...for rank 0",
    "test_fsdp": "the module behind collective...FSDP(layers.0)...FSDP(layers.1)",
    "test_fsdp_with_no_root": "FSDP(Layers.layers.0)...FSDP(Layers.layers.1)",
    "test_fsdp_with_two_models": "the module behind...fully_shard #3...fully_shard #6",
    "test_fsdp_in_a_plain_loop": "the module behind...fully_shard #1...fully_shard #2",
    "test_fsdp_unsharded_by_hand": "the module behind...fully_shard #1...fully_shard #2",
    "test_after_an_error_on_every_rank": "ranks disagree on collective...float32[2]...int32[2]",
    "test_after_an_error_on_one_rank": "ranks disagree on collective...float32[2]...int32[2]",
    "test_reductions_that_cancel": "ranks disagree on collective #1...MIN...MAX",
    "test_read": f"{READ}...started all_reduce #1...read the result in sum",
    "test_read_as_a_list": f"{READ}...in tolist",
    "test_read_through_an_earlier_view": READ,
    "test_read_through_a_dtensor": READ,
    "test_read_in_inference_mode": READ,
    "test_read_after_inference_mode": READ,
    "test_read_of_a_list_of_scalars": READ,
    "test_read_before_the_future": READ,
    "test_read_before_a_callbacks_future": f"{READ}...in sum",
    "test_read_before_collected_futures": READ,
    "test_read_before_a_hooks_future": READ,
    "test_read_later_in_the_backward_pass": f"{READ}...in mul",
    "test_read_by_another_call": f"{READ}...in all_gather",
    "test_read_after_the_backward_pass": READ,
    "test_read_under_the_profiler": f"{READ}...in sum",
    "test_read_under_a_mode": f"{READ}...in mm",
    "test_read_by_a_copy_of_a_view": f"{READ}...in narrow_copy",
    "test_read_of_a_peers_part": READ,
    "test_read_after_a_barrier_of_another_group": READ,
    "test_read_after_many_calls": READ,
    "test_changed_in_a_comm_hook": f"{CHANGED}...in div_",
    "test_freed": CHANGED,
    "test_changed": f"{CHANGED}...started send #1...in zero_",
    "test_changed_through_numpy": f"{CHANGED}...by the time of the wait",
}
AT_ALL = {
    "test_never_waited": "a call was never waited for...started all_reduce #1",
    "test_future_never_waited": "a call was never waited for",
    "test_thread_that_comes_late": THREADS,
    "test_tasks_that_one_worker_happens_to_get": THREADS,
    "test_tags": "rely on their tags...with tag 1...with tag 2",
    "test_any_source": "a receive from any source",
    "test_larger_receive": "the size of a transfer...float32[2]...float32[4]",
    "test_ungrouped": f"{BUFFERED}...called send #1...and then recv #1...batch_isend_irecv",
    "test_two_batches": BUFFERED,
    "test_send_across_a_collective": f"{BUFFERED}...and then all_reduce...and then recv",
    "test_opposite_orders": "two groups in opposite orders...the default group...and then",
    "test_threads": f'{THREADS}...on the main thread...on thread "logger"',
    "test_async_save": THREADS,
    "test_shapes": "the shape in collective #1...[2, 4]...[4, 2]",
    "test_shapes_of_a_transfer": "the shape of a transfer...[2, 4]...[4, 2]",
    "test_memory_formats": "the shape in collective #1...with channels last",
    "test_strided": "not contiguous...shape [4, 2] with strides [1, 4]",
    "test_mixed_memory_formats": "differ in memory format...[60, 1, 15, 3]...[60, 20, 5, 1]",
    "test_missing_dtype": "a call that NCCL refuses...gave int16 to send",
}
EVERY_RULE = BY_DEFAULT | AT_ALL
# On gloo this one hangs or aborts by itself, now and then.
ERRATIC = "test_async_save"


def run_rules(factory, *options):
    project = Project(factory.mktemp("rules"))
    project.copy("rules", "within_the_rules")
    return project.run("--dist-world-size=2", "--dist-stall=0.2", "--tb=short", *options)


@pytest.fixture(scope="module")
def at_all(tmp_path_factory):
    return run_rules(tmp_path_factory, "--dist-device=cpu", "--dist-checks=all")


@pytest.fixture(scope="module")
def by_default(tmp_path_factory):
    # The default level sees these as the other does.
    repeats = "test_fsdp_", "after_many_calls"
    steady = " and ".join(f"not {name}" for name in (ERRATIC, *repeats))
    return run_rules(tmp_path_factory, "--dist-device=cpu", "test_rules.py", "-k", steady)


def assert_tells(run, test):
    case = run.cases[f"{test}[faulty]"]
    assert case.outcome == "failed"
    pattern = ".*".join(map(re.escape, EVERY_RULE[test].split("...")))
    assert re.search(pattern, case.text, re.DOTALL), case.text
    for place in marked_lines("rules", test):
        assert place in case.text


def not_passed(run):
    return {name for name, outcome in run.outcomes.items() if outcome != "passed"}


def faulty(tests):
    return {f"{test}[faulty]" for test in tests}


@pytest.mark.parametrize("test", EVERY_RULE)
def test_a_mistake_fails_with_its_lines(at_all, test):
    assert_tells(at_all, test)


def test_nothing_that_is_right_fails(at_all):
    assert not_passed(at_all) == faulty(EVERY_RULE)
    assert "distparallel: checks all" in at_all.output


def test_only_what_is_wrong_on_this_backend_fails_by_default(by_default):
    ran = [test for test in BY_DEFAULT if f"{test}[faulty]" in by_default.cases]
    assert len(ran) > 25
    assert not_passed(by_default) == faulty(ran)
    for test in ran:
        assert_tells(by_default, test)


def rules_in(case):
    return set(re.findall(r"\[([a-z-]+)\]$", case.text, re.M))


def test_each_finding_ends_with_a_name_and_each_name_is_used(at_all):
    named = {test: rules_in(at_all.cases[f"{test}[faulty]"]) for test in EVERY_RULE}
    assert all(named.values())
    elsewhere = {"unmatched-call", "framework-mismatch", "other-device"}
    elsewhere |= {"stream-race", "early-free", "host-race"}
    assert set().union(*named.values()) == set(RULES) - elsewhere


def test_allow_turns_off_that_rule_alone(project):
    project.write(
        test_it="""
            import pytest, torch, torch.distributed as dist

            def read_then_change(x):
                work = dist.all_reduce(x, async_op=True)
                x.sum(), x.zero_(), work.wait()

            def mismatch():
                ops = dist.ReduceOp.MAX, dist.ReduceOp.MIN
                dist.all_reduce(torch.ones(1), ops[dist.get_rank()])

            def test_other_rules_stay(world): read_then_change(torch.ones(2))

            @pytest.mark.world(allow=["changed-in-flight"])
            def test_marker_adds_to_the_option(): read_then_change(torch.ones(2))

            def test_ini_adds_too(world): mismatch()

            @pytest.mark.world(allow=["unmatched-call"])
            def test_leaves_a_send(world):
                world.rank or setattr(dist, "kept", dist.isend(torch.zeros(1), 1))

            def test_is_not_sent_that(world):
                x = torch.ones(1) - world.rank
                dist.recv(x, 0) if world.rank else dist.send(x, 1)
                assert x == 1

            @pytest.mark.world(allow=["tag"])
            def test_bad_name(): pass
        """
    )
    options = "--dist-device=cpu", "--dist-world-size=2", "-o", "dist_allow=call-mismatch tags"
    run = project.run(*options, "--dist-allow=read-before-wait")
    assert list(run.outcomes.values()) == ["failed", *["passed"] * 4, "error"]
    assert rules_in(run.cases["test_other_rules_stay"]) == {"changed-in-flight"}
    assert "no rule is named 'tag'; did you mean tags?" in run.cases["test_bad_name"].text
    assert "--dist-allow: no rule is named 'x'; give one of" in project.run("--dist-allow=x").output


@needs_sim
def test_the_simulated_device_checks_everything(tmp_path_factory):
    run = run_rules(tmp_path_factory, "--dist-device=sim")
    assert not_passed(run) == faulty(EVERY_RULE)
    for test in ("test_read", "test_read_after_the_backward_pass", "test_tags", "test_shapes"):
        assert_tells(run, test)


ORDER = """
    import pytest, torch, torch.distributed as dist

    @pytest.fixture
    def x(world):
        return torch.ones(4, device=world.device)

    def test_later_call(x):
        first = dist.all_reduce(x, async_op=True)
        dist.all_reduce(torch.ones_like(x))
        x.sum(), first.wait()

    def test_chained(x):
        for work in [dist.all_reduce(x, async_op=True) for _ in range(2)]:
            work.wait()

    def test_synchronize(world, x):
        work = dist.all_reduce(x, async_op=True)
        torch.get_device_module(world.device).synchronize()
        x.sum(), work.wait()

    def test_barrier_after_a_reduce_scatter(x):
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        work = scatter(part := x.new_zeros(2), x, async_op=True)
        dist.barrier()
        part.sum(), work.wait()

    def test_barrier_after_a_receive(world, x):
        work = dist.irecv(x, 0) if world.rank else dist.isend(x, 1)
        dist.barrier()
        x.sum(), work.wait()
"""


def test_order_is_that_of_the_backend_in_use(project, two_ranks):
    project.write(test_it=ORDER)
    run = project.run(*two_ranks)
    is_in_order = "--dist-device=sim" in two_ranks
    assert list(run.outcomes.values()) == ["passed" if is_in_order else "failed"] * 5
    assert is_in_order or all(map(rules_in, run.cases.values()))


@needs_sim
def test_the_first_fsdp_names_its_modules(project):
    """It refuses to run on the CPU."""
    project.write(
        test_it="""
            import pytest, torch
            from torch.distributed.fsdp import FullyShardedDataParallel

            class Layers(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

                def forward(self, x, chosen):
                    return self.layers[chosen](x)

            @pytest.mark.world(2, checks="default")
            @pytest.mark.parametrize("faulty", [False, True])
            def test_it(world, faulty):
                policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy([torch.nn.Linear])
                model = FullyShardedDataParallel(
                    Layers(), auto_wrap_policy=policy, device_id=world.device
                )
                for chosen in (0, world.rank * faulty):
                    model(torch.ones(4, device=world.device), chosen).sum().backward()
        """
    )
    run = project.run("--dist-device=sim")
    assert list(run.outcomes.values()) == ["passed", "failed"]
    assert re.search(r"FSDP\(layers.0\).*\n.*FSDP\(layers.1\)", run.cases["test_it[True]"].text)


def test_the_docs_show_real_output(at_all):
    def without_numbers(text):
        return re.sub(r" +", " ", re.sub(r"\.py:\d+|group \d+", "", text))

    page = (Path(__file__).parents[2] / "docs/failures.md").read_text()
    section = page.partition("\n## Checks\n")[2].partition("\n## ")[0]
    listed = "".join(re.findall(r"^\| (`.*?`) \|", section, re.M))
    assert set(RULES) <= set(re.findall(r"`([a-z-]+)`", listed))
    shown = re.findall(r"^```text\n(.*?)^```", section, re.M | re.S)
    assert len(shown) >= 3
    for text in shown:
        assert without_numbers(text) in without_numbers(at_all.output)


def test_markers_and_a_breach(project):
    project.write(
        test_it="""
            import pytest, torch, torch.distributed as dist

            def forget():
                dist.all_reduce(torch.ones(1), async_op=True)
                dist.all_reduce(torch.ones(1))

            pytestmark = pytest.mark.world(2, checks="all")

            def test_asks_for_all(): forget()

            @pytest.mark.xfail(strict=True)
            def test_expected(): forget()

            @pytest.mark.xfail(raises=KeyError)
            def test_something_else_expected(): forget()

            def test_skipped():
                forget()
                pytest.skip()

            @pytest.mark.world(2, checks="most")
            def test_bad_level(): pass
        """
    )
    run = project.run("--dist-device=cpu")
    assert list(run.outcomes.values()) == ["failed", "xfailed", "failed", "skipped", "error"]
    assert 'give "default", "all" or "off"' in run.cases["test_bad_level"].text


STOCK = """
    import time, pytest, torch, torch.distributed as dist
    import torch.distributed.tensor
    from torch.distributed import device_mesh, distributed_c10d, rendezvous

    def patched():
        owners = [dist.Work, dist.Store, dist.TCPStore, dist.ProcessGroup, dist.ProcessGroupGloo]
        owners += [torch._C.Future, torch._C, torch.Tensor, torch.autograd, device_mesh.DeviceMesh]
        owners += [distributed_c10d, __import__("sys").modules[rendezvous.__module__]]
        values = [value for owner in owners for value in vars(owner).values()]
        codes = [value.__code__ for value in values if type(value) is type(patched)]
        found = [code.co_name for code in codes if "pytest_distparallel" in code.co_filename]
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        return found + ["kernel"] * has_kernel("c10d::allreduce_", "BackendSelect")

    @pytest.mark.world(2)
    def test_unmarked(): assert not patched()

    @pytest.mark.world(2, checks="all")
    def test_marked_all(): assert not patched()

    @pytest.mark.world(2, checks="off", init_process_group=False)
    def test_marked_off(world):
        dist.init_process_group(world.backend)
        dist.all_reduce(torch.ones(1, dtype=torch.int32 if world.rank else torch.float32))
        assert not patched()

    @pytest.mark.world(2, checks="off", timeout=2)
    def test_hang(world):
        dist.recv(torch.ones(1), 1 - world.rank)
"""


@pytest.mark.parametrize(
    ("options", "others"),
    [(["--dist-checks=off"], "passed"), (["--dist-start-method=forkserver"], "failed")],
)
def test_off_is_stock_torch(project, options, others):
    project.write(test_it=STOCK)
    run = project.run("--dist-device=cpu", "--dist-stall=0.1", *options)
    assert list(run.outcomes.values()) == [others, others, "passed", "failed"]
    assert run.cases["test_hang"].text.startswith("timeout")
    assert "dist.recv(" in run.cases["test_hang"].text
