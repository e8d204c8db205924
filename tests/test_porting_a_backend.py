"""The example backend passes the bundled suites, and each fault planted in it is caught.

The suites run with --pyargs from another folder, as a porter runs them.
"""

import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from inner_run import PATIENCE
from planted_faults import FAULTS
from report_samples import ROOT
from shell import kept_variables

from pytest_distparallel.results import report

EXAMPLE = ROOT / "examples" / "relay_backend.py"
RELAY = ("--dist-device=cpu", "--dist-import=relay_backend", "--dist-backend=relay")
SUITES = "pytest_distparallel.suites"


def run_suites(project, names, *options):
    shutil.copy(EXAMPLE, project.folder)
    modules = [f"{SUITES}.{name}" for name in names]
    run = project.run("--pyargs", *modules, "--dist-strict", "--dist-report=r.json", *options)
    return run, {test.id: test for test in report.load(project.folder / "r.json").tests}


@pytest.fixture(scope="module")
def example(module_project):
    names = [
        "tensor_parallel.test_gpt",
        "tensor_parallel.test_volume",
        "pipeline.test_gpt",
        "collectives",
    ]
    basic = "not test_gpt.py or test_loss_and_gradients_match"
    return run_suites(module_project, names, *RELAY, "--dist-world-size=4", "-k", basic)


@pytest.fixture(scope="module")
def planted(module_project):
    shutil.copy(Path(__file__).with_name("planted_faults.py"), module_project.folder)
    options = ("-p", "planted_faults", "--dist-world-size=4")
    return run_suites(module_project, ["collectives"], *RELAY, *options)[1]


def test_the_example_passes_the_collective_and_gpt_suites(example):
    run, tests = example
    assert run.status == 0
    passed = Counter(name.split("/")[1] for name, t in tests.items() if t.outcome == "passed")
    assert passed["collectives"] > 150 and passed["tensor_parallel"] and passed["pipeline"]


def test_what_the_example_refuses_is_unsupported(example):
    _, tests = example
    for name in (
        "basics.py::test_collective[all_gather_coalesced]",
        "point_to_point.py::test_receive_from_any_rank",
        "reduce_ops.py::test_sum[float8_e5m2]",
    ):
        test = tests[f"suites/collectives/test_{name}"]
        assert test.outcome == "unsupported" and test.message


def test_collectives_run_first_and_the_basics_before_the_rest(example):
    files = list(dict.fromkeys(name.partition("::")[0] for name in example[1]))
    assert files[0] == "suites/collectives/test_basics.py"
    models = ["tensor_parallel/test_gpt", "tensor_parallel/test_volume", "pipeline/test_gpt"]
    assert files[-3:] == [f"suites/{name}.py" for name in models]


@pytest.mark.parametrize("test", FAULTS, ids=[fault.name for fault in FAULTS.values()])
def test_a_planted_fault_is_caught(example, planted, test):
    fault, result = FAULTS[test], planted[test]
    assert result.outcome == fault.outcome != example[1][test].outcome
    assert fault.says in result.message + result.details


def test_gloos_strided_broadcast_shows_as_wrong(project):
    options = ("--dist-device=cpu", "--dist-world-size=2", "-k", "test_column_view and broadcast")
    _, tests = run_suites(project, ["collectives.test_layouts"], *options)
    test = tests["suites/collectives/test_layouts.py::test_column_view[broadcast]"]
    assert (test.outcome, test.fault) == ("known_failure", "wrong")


def doctor(folder, *options):
    command = [Path(sys.executable).with_name("distparallel"), "doctor"]
    return subprocess.run(
        [*command, "-p", "distparallel", *options],
        cwd=folder,
        env=kept_variables() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def test_doctor_explains_a_described_device_and_tries_an_all_reduce(project):
    shutil.copy(EXAMPLE, project.folder)
    guide = (ROOT / "docs" / "devices.md").read_text("utf-8")
    project.write(conftest=guide.partition("```python\n")[2].partition("```")[0])
    (project.folder / "pytest.ini").write_text("[pytest]\ndist_report = r.json\naddopts = -k none")
    result = doctor(project.folder, "--dist-import=relay_backend", "--dist-device=acme")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "acme, Acme 9000, 2 visible" in result.stdout
    assert "relay (the default for acme)" in result.stdout
    assert "The all-reduce is right at world size 2." in result.stdout
    assert not (project.folder / "r.json").exists()


def test_doctor_fails_on_a_wrong_all_reduce(project):
    project.write(conftest="import torch.distributed as d; d.all_reduce = lambda tensor: None")
    result = doctor(project.folder, "--dist-device=cpu", "--dist-world-size=2")
    assert result.returncode == 1 and "not [2, 1]" in result.stdout


def test_doctor_lists_the_private_names_and_any_that_is_missing(project):
    project.write(
        conftest="import torch.distributed.distributed_c10d as c; del c._get_split_source"
    )
    result = doctor(project.folder, "--dist-device=cpu")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "_create_c10d_store" in result.stdout
    assert "distributed_c10d._get_split_source is missing in torch" in result.stdout


def test_doctor_lists_what_there_is_when_the_backend_is_absent(project):
    result = doctor(project.folder, "--dist-backend=absent")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no absent backend" in result.stderr and "gloo (cpu" in result.stdout
