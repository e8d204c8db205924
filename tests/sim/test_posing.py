"""Code that is written for CUDA or XPU runs unedited, and nothing takes it for hardware."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from inner_run import PATIENCE, Project
from needs import needs_sim
from shell import kept_variables

from pytest_distparallel.command import main as distparallel

pytestmark = needs_sim

NOTICE = "is a simulated device: no result here is from real hardware"
REFUSED = {
    "test_refused_dtype": "aten::avg_pool3d in this dtype",
    "test_refused_graph": "graphs",
    "test_refused_graph_of_any_accelerator": "graphs",
    "test_refused_sensor": "sensors",
    "test_refused_operator": "aten::cudnn_convolution",
    "test_refused_on_one_rank": "sparse, nested or quantized tensors (rank 1)",
    "test_refused_extension": "kernels, such as those of the extension fused",
    "test_refused_linking": "kernels, such as those of the extension offload",
    "test_refused_function": "_memorySnapshot",
    "test_refused_in_a_worker": "sparse",
    "test_refused_optimizer_state": "fused Adam with bfloat16 states",
    "test_refused_transform": "aten::_fft_r2c in this dtype",
}
REFUSED_ON_CUDA = REFUSED | {
    "test_refused_in_a_queue": "sharing tensors between processes",
    "test_refused_in_a_pipe": "sharing tensors between processes",
}
ONLY_CUDA = "only torch.cuda has it", "XCCL has no watchdog"


@pytest.fixture(scope="module", params=["cuda", "xpu"])
def gpu(request):
    return request.param


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory, gpu):
    project = Project(tmp_path_factory.mktemp(gpu))
    project.copy("posed_device", "posed_groups")
    options = "--dist-world-size=2", "--dist-memory=1GiB", "--dist-timeout=60", "--dist-adopt"
    # One template, so that the ranks are forks of a process that had torch before the device.
    return project.run(f"--dist-device=sim:{gpu}", *options, "--dist-report=run.json")


def python(code, **variables):
    command, env = [sys.executable, "-c", code], kept_variables() | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)


def test_ordinary_code_passes(ordinary, gpu):
    cases = {name: case for name, case in ordinary.cases.items() if name not in REFUSED_ON_CUDA}
    if gpu == "xpu":
        cases = {
            name: case for name, case in cases.items() if not case.message.startswith(ONLY_CUDA)
        }
    failing = {name: case.message for name, case in cases.items() if case.outcome != "passed"}
    assert "same device" in failing.pop("test_a_failure_after_a_handled_refusal")
    assert "rank 0's own" in failing.pop("test_a_failure_beside_a_refusal")
    assert "a NaN was about" in failing.pop("test_a_nan_is_an_assert_where_that_is_asked_for")
    if gpu == "cuda":
        # The test expects the error, but the device is lost, as the process would be.
        assert "Watchdog caught" in failing.pop("test_the_watchdog_ends_the_device")
    assert failing == {} and len(cases) > 30
    assert "start method fork" in ordinary.output
    assert "aot_eager stands in for Inductor" in ordinary.output


def test_what_is_not_modelled_is_unsupported(ordinary, gpu):
    tests = json.loads(ordinary.log.with_name("run.json").read_text())["tests"]
    found = {
        t["id"].partition("::")[2]: t["message"] for t in tests if t["outcome"] == "unsupported"
    }
    refused = REFUSED_ON_CUDA if gpu == "cuda" else REFUSED
    assert found.keys() == refused.keys()
    for name, what in refused.items():
        assert "the simulated device does not model" in found[name] and what in found[name]


def test_every_report_says_that_it_is_simulated(ordinary, gpu, capsys):
    assert ordinary.output.count(f"sim:{gpu} {NOTICE}") == 2 and "checks all" in ordinary.output
    assert '<property name="dist_simulated" value="true"' in ordinary.junit.read_text()
    report, page = (str(ordinary.log.with_name(name)) for name in ("run.json", "page.html"))
    for command in (["compare", report, report], ["matrix", report, "--html", page]):
        assert distparallel(command) == 0
        assert f"sim:{gpu} (simulated)" in capsys.readouterr().out.replace("\\", "")
    assert f"sim:{gpu} (simulated)" in Path(page).read_text()
    assert distparallel(["baseline", report]) == 0
    assert f'device = "{gpu}"' not in capsys.readouterr().out


def test_the_usual_fall_back_no_longer_hides_a_bug(project, gpu):
    project.write(
        test_it=f"""
            import pytest, torch

            @pytest.mark.world(2)
            def test_it():
                device = "{gpu}" if torch.{gpu}.is_available() else "cpu"
                torch.nn.Embedding(4, 4).to(device)(torch.arange(4))

            def test_used(world):
                assert torch.ones(1, device=world.device).item() == 1
        """
    )
    run = project.run(f"--dist-device=sim:{gpu}", "--dist-world-size=2")
    assert f"{gpu}:0 (self) and cpu (index)" in run.cases["test_it"].text
    assert "never used" not in run.output
    run = project.run("--dist-device=sim", "--dist-world-size=2")
    assert "distparallel: test_it.py::test_it never used sim" in run.output
    assert "--dist-device=sim:cuda" in run.output


def test_an_adopted_test_uses_sim_through_its_workers(project):
    project.write(
        test_it="""
            import pytest, torch

            def work(rank, device):
                assert torch.ones(1, device=device).item() == 1

            @pytest.mark.parametrize("device", ["cpu", "sim"])
            def test_it(device):
                torch.multiprocessing.spawn(work, (device,))
        """
    )
    run = project.run("--dist-device=sim", "--dist-adopt")
    assert run.status == 0 and "distparallel: test_it.py::test_it[cpu] never used" in run.output


def test_a_timeout_that_xccl_ignores_does_not_hide_a_deadlock(project):
    project.write(
        test_it="""
            import datetime, torch, torch.distributed as dist

            def test_it(world):
                group = dist.new_group(timeout=datetime.timedelta(seconds=30))
                x = torch.ones(1, device=world.device)
                dist.recv(x, 1 - world.rank, group)
                x.item()
        """
    )
    run = project.run("--dist-device=sim:xpu", "--dist-world-size=2", "--dist-timeout=60")
    assert run.cases["test_it"].text.startswith("deadlock: no rank can proceed")


def test_a_world_gets_as_many_devices_as_it_needs(project, gpu):
    project.write(
        test_it="""
            import pytest, torch, torch.distributed as dist

            @pytest.mark.world(2, 9)
            def test_it(world):
                assert torch.accelerator.device_count() == max(world.size, 8)
                x = torch.full((1,), world.device.index, device=world.device)
                dist.all_reduce(x)
                assert x.item() == sum(range(world.size))
        """
    )
    run = project.run(f"--dist-device=sim:{gpu}", "--dist-strict")
    assert list(run.outcomes.values()) == ["passed"] * 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_world_of_64(project):
    project.write(
        test_it="""
            import torch, torch.distributed as dist

            def test_it(world):
                x = torch.ones(1, device=world.device)
                dist.all_reduce(x, group=world.mesh(dp=8, tp=8).get_group("dp"))
                assert (x.item(), x.device.index) == (8, world.rank)
        """
    )
    run = project.run("--dist-device=sim:cuda", "--dist-world-size=64")
    assert run.outcomes == {"test_it": "passed"}


def test_workers_of_xdist_lease_devices(project, gpu):
    variable = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}[gpu]
    project.write(
        test_it=f"""
            import os, pytest, torch, torch.distributed as dist

            @pytest.mark.parametrize("n", range(2))
            def test_it(world, n):
                assert os.environ["{variable}"] in ("3,4", "5,6")
                assert torch.accelerator.device_count() == 2
                dist.barrier()
        """
    )
    options = f"--dist-device=sim:{gpu}", "--dist-world-size=2", "-p", "xdist", "-n2"
    run = project.run(*options, env={variable: "3,4,5,6"})
    assert list(run.outcomes.values()) == ["passed"] * 2 and NOTICE in run.output


def test_a_run_that_inherits_the_device_says_so(project, gpu):
    project.write(test_it="def test_it(world): pass")
    run = project.run("--dist-world-size=1", env={"DISTPARALLEL_SIM": gpu}, new_interpreter=True)
    assert run.status == 0 and f"device sim:{gpu} " in run.output and NOTICE in run.output


def test_a_process_that_asks_for_nothing_loads_one_file():
    code = "import sys, torch; print([name for name in sys.modules if 'distparallel' in name])"
    loaded = [name for name in eval(python(code).stdout) if "editable" not in name]
    assert loaded == ["distparallel_autoload"]


@pytest.mark.parametrize(
    ("built_for", "wanted", "has_driver", "cause"),
    [
        ("cuda", "cuda", True, "could reach the real GPU"),
        ("xpu", "xpu", False, "built for xpu"),
        ("xpu", "cuda", False, "built for xpu"),
    ],
)
def test_a_build_that_could_reach_a_gpu_is_refused(
    monkeypatch, built_for, wanted, has_driver, cause
):
    import torch

    from pytest_distparallel.sim import posing
    from pytest_distparallel.sim.building import Unavailable

    monkeypatch.setattr(torch._C, "_accelerator_getAccelerator", lambda: torch.device(built_for))
    monkeypatch.setattr(posing, "_has_driver", lambda: has_driver)
    with pytest.raises(Unavailable, match=f"{cause}.*pip install .*/whl/cpu$"):
        posing.check(wanted)


def test_a_bad_variable_is_named():
    assert (
        "DISTPARALLEL_SIM=rocm: give cuda or"
        in python("import torch", DISTPARALLEL_SIM="rocm").stderr
    )


@pytest.mark.parametrize(
    ("options", "variables", "cause"),
    [
        (["--dist-device=sim:rocm"], {}, "give sim or sim:cuda or sim:xpu"),
        (["--dist-device=cpu", "--dist-memory=1GiB"], {}, "needs a simulated device"),
        (["--dist-memory=lots"], {}, "not a size"),
        (["--dist-device=sim:xpu"], {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "child processes"),
        (["--dist-device=sim:xpu"], {"ZE_AFFINITY_MASK": "-1"}, "because of ZE_AFFINITY_MASK"),
    ],
)
def test_a_bad_request_is_one_line(project, options, variables, cause):
    project.write(test_it="def test_it(world): pass")
    run = project.run(*options, env=variables)
    assert run.status == pytest.ExitCode.USAGE_ERROR and "Traceback" not in run.output
    assert [line for line in run.output.splitlines() if line.startswith("ERROR") and cause in line]


def test_ordinary_tests_do_not_pass_with_the_devices_hidden(project):
    project.write(test_it="import torch\ndef test_it(): assert not torch.cuda.is_available()")
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    run = project.run("--dist-device=sim:cuda", env=hidden)
    assert run.status == pytest.ExitCode.USAGE_ERROR and "of CUDA_VISIBLE_DEVICES" in run.output
    # A test may hide them from its child.
    child = project.run(env=hidden | {"DISTPARALLEL_SIM": "cuda"}, new_interpreter=True)
    assert child.outcomes == {"test_it": "passed"}


@pytest.mark.slow
def test_trainer_with_fsdp2_and_lightning_with_ddp(project):
    project.copy("posed_frameworks")
    options = "--dist-device=sim:cuda", "--dist-world-size=2", "--dist-start-method=fork"
    assert list(project.run(*options).outcomes.values()) == ["passed"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "extent",
    [
        "6 float32 bfloat16",
        pytest.param(
            "50 float32 float16 bfloat16 int64 bool complex64", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_operators_give_the_cpus_values(gpu, extent):
    command = [sys.executable, Path(__file__).with_name("operator_sweep.py"), *extent.split()]
    env = kept_variables() | {"DISTPARALLEL_SIM": gpu, "OMP_NUM_THREADS": "1"}
    sweep = subprocess.run(command, env=env, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert sweep.returncode == 0, sweep.stdout[-200:] + os.linesep + sweep.stderr[-4000:]
    outcomes = dict(line.split(" ", 1) for line in sweep.stdout.splitlines())
    fine = "same", "arbitrary", "untried"
    others = {name: outcome for name, outcome in outcomes.items() if outcome not in fine}
    assert others == {name: "refused" for name in others if "sparse" in name}
    assert list(outcomes.values()).count("same") > 0.9 * len(outcomes) > 900
