"""The job runner, around a stand-in for the script that installs torch and runs pytest."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from report_samples import ROOT

RECORDING_SUITES = f"""#!{sys.executable}
import json, os, pathlib, sys
print(os.environ["TORCH_VERSION"], os.environ["EXTRAS"], *sys.argv[1:])
if found := os.environ.get("FOUND"):
    (path,) = [word.partition("=")[2] for word in sys.argv if word.startswith("--dist-report")]
    pathlib.Path(path).write_text(json.dumps({{"environment": {{"torch_version": found}}}}))
sys.exit(0 if found else 4)
"""


@pytest.fixture
def matrix(tmp_path):
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    (tmp_path / "ci/suites").write_text(RECORDING_SUITES)
    (tmp_path / "ci/suites").chmod(0o755)
    (tmp_path / "reports").mkdir()

    def run(*arguments, **variables):
        command = [sys.executable, tmp_path / "ci/matrix.py", *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


def test_accelerator_jobs_wait_to_be_enabled(matrix):
    jobs = json.loads(matrix("github", CUDA_RUNNER="false", XPU_RUNNER="true").stdout)["include"]
    assert [job["device"] for job in jobs] == ["cpu", "cpu", "cpu", "xpu"]


def test_a_job_is_strict_and_names_its_device(matrix):
    result = matrix("run", "cpu-torch2.8", "-k", "ipex", FOUND="2.8.0+cu128")
    assert result.returncode == 0
    assert result.stdout.startswith("2.8.0 suites,ipex --dist-strict --dist-device=cpu ")
    assert result.stdout.endswith(" ci/test_ipex.py -k ipex\n")


def test_a_job_fails_on_another_torch(matrix):
    result = matrix("run", "cpu-torch2.8", FOUND="2.13.0+cpu")
    assert result.returncode == 1 and "ran on 2.13.0+cpu" in result.stderr


def test_a_job_that_fails_early_leaves_no_old_report(matrix, tmp_path):
    (tmp_path / "reports/cuda.json").write_text("{}")
    assert matrix("run", "cuda").returncode == 4
    assert not (tmp_path / "reports/cuda.json").exists()
