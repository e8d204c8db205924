"""The job runner, around a stand-in for the script that installs torch and runs pytest."""

import json
import shutil
import subprocess
import sys

import pytest
from report_samples import ROOT
from shell import kept_variables

from pytest_distparallel.compat.name_check import NEWEST_TESTED

NEWEST = (ROOT / "requirements-newest.txt").read_text().split("==")[1].strip()
JOBS = json.loads((ROOT / "ci/matrix.json").read_text())
SWITCHES = {job["enabled_by"]: job["name"] for job in JOBS if "enabled_by" in job}
WORKFLOW = (ROOT / ".github/workflows/ci.yml").read_text()
OLDEST = {"FOUND": "2.8.0+cpu", "FOUND_PYTHON": "3.10.13", "FOUND_PYTEST": "8.2.0"}

RECORDING_SUITES = f"""#!{sys.executable}
import json, os, pathlib, sys
print(os.environ["TORCH_VERSION"], os.environ["EXTRAS"], *sys.argv[1:])
if found := os.environ.get("FOUND"):
    (path,) = [word.partition("=")[2] for word in sys.argv if word.startswith("--dist-report")]
    ranks = int(os.environ.get("RANKS", 4))
    environment = {{"torch_version": found, "world_size": ranks}} if ranks else None
    software = {{name: os.environ.get("FOUND_" + name.upper()) for name in ("python", "pytest")}}
    pathlib.Path(path).write_text(json.dumps({{"environment": environment, "software": software}}))
print(os.environ.get("PYTHON"), os.environ["WITH_PYTEST"], file=sys.stderr)
sys.exit(int(os.environ.get("STATUS", 0 if found else 4)))
"""


@pytest.fixture
def matrix(tmp_path):
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    shutil.copy(ROOT / "requirements-newest.txt", tmp_path)
    (tmp_path / "ci/suites").write_text(RECORDING_SUITES)
    (tmp_path / "ci/suites").chmod(0o755)
    (tmp_path / "reports").mkdir()

    def run(*arguments, **variables):
        command = [sys.executable, tmp_path / "ci/matrix.py", *arguments]
        environ = kept_variables() | dict.fromkeys(SWITCHES, "") | variables
        return subprocess.run(command, env=environ, capture_output=True, text=True)

    return run


def names(result):
    return [job["name"] for job in json.loads(result.stdout)]


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_self_hosted_job_waits_for_its_own_variable(matrix, switch):
    variables = dict.fromkeys(SWITCHES, "false") | {switch: "true"}
    assert names(matrix("github", "self-hosted", **variables)) == [SWITCHES[switch]]
    # Or the job could never be switched on.
    assert f"{switch}: ${{{{ vars.{switch} }}}}" in WORKFLOW


def test_with_no_variable_there_is_no_self_hosted_job(matrix):
    assert matrix("github", "self-hosted").stdout == "[]\n"


def test_no_variable_adds_a_self_hosted_job_to_the_hosted_ones(matrix):
    hosted = names(matrix("github", "hosted", **dict.fromkeys(SWITCHES, "true")))
    assert hosted and not {*SWITCHES.values(), "nightly"} & set(hosted)


def test_a_nightly_job_is_scheduled_and_needs_a_nightly_torch(matrix):
    assert "cpu-nightly" in names(matrix("github", "scheduled"))
    assert matrix("run", "cpu-nightly", FOUND="2.99.0.dev20300101+cpu").returncode == 0
    result = matrix("run", "cpu-nightly", FOUND=NEWEST)
    assert result.returncode == 1 and f"is for a nightly torch but ran on {NEWEST}" in result.stderr


def test_the_newest_job_runs_on_what_the_plugin_calls_the_newest_tested(matrix):
    assert NEWEST.startswith(f"{NEWEST_TESTED['torch']}.")
    python = f"{NEWEST_TESTED['Python']}.0"
    assert matrix("run", "newest", FOUND=NEWEST, FOUND_PYTHON=python).returncode == 0
    assert matrix("run", "newest", FOUND=NEWEST, FOUND_PYTHON="3.11.7").returncode == 1
    assert matrix("run", "newest", FOUND="2.13.0", FOUND_PYTHON=python).returncode == 1


def test_a_job_is_strict_and_names_its_device(matrix):
    result = matrix("run", "cpu-torch2.8", "-k", "ipex", FOUND="2.8.0+cu128")
    assert result.returncode == 0
    assert result.stdout.startswith("2.8.0 suites,ipex --dist-strict --dist-device=cpu ")
    assert result.stdout.endswith(" ci/test_ipex.py -k ipex\n")


def test_a_job_fails_on_another_torch(matrix):
    result = matrix("run", "cpu-torch2.8", FOUND="2.13.0+cpu")
    assert result.returncode == 1 and "ran on 2.13.0+cpu" in result.stderr


def test_the_oldest_job_is_for_the_oldest_versions_that_the_package_admits():
    (job,) = [job for job in JOBS if job["name"] == "oldest"]
    declared = (ROOT / "pyproject.toml").read_text().partition("[project.optional")[0]
    assert f'requires-python = ">={job["python"]}"' in declared
    for name in ("pytest", "torch"):
        assert f'"{name}>={job[name].removesuffix(".0")}"' in declared


def test_the_oldest_job_asks_for_its_versions_and_runs_the_projects_tests(matrix):
    result = matrix("run", "oldest", **OLDEST)
    assert (result.returncode, result.stderr) == (0, "python3.10 8.2.0\n")
    assert result.stdout.startswith("2.8.0 tests ") and result.stdout.endswith(" tests\n")
    assert matrix("run", "oldest", **OLDEST, PYTHON="mine").stderr == "mine 8.2.0\n"


@pytest.mark.parametrize(
    ("variable", "version"),
    [
        ("FOUND", "2.9.1"),
        ("FOUND_PYTHON", "3.11.7"),
        ("FOUND_PYTHON", "3.100.0"),
        ("FOUND_PYTEST", "8.2.2"),
    ],
)
def test_the_oldest_job_fails_on_any_other_version(matrix, variable, version):
    result = matrix("run", "oldest", **OLDEST | {variable: version})
    assert result.returncode == 1 and f"but ran on {version}" in result.stderr


@pytest.mark.parametrize("job", ["cuda", "xpu", "cuda-shared"])
def test_a_job_needs_two_ranks_to_pass(matrix, tmp_path, job):
    assert matrix("run", job, FOUND=NEWEST, RANKS="2").returncode == 0
    result = matrix("run", job, FOUND=NEWEST, RANKS="1")
    assert result.returncode == 1 and f"{job} ran at world size 1" in result.stderr
    assert (tmp_path / f"reports/{job}.json").exists()


@pytest.mark.parametrize("variables", [{"FOUND": NEWEST, "RANKS": "0"}, {"STATUS": "0"}])
def test_a_job_cannot_pass_without_showing_its_world(matrix, variables):
    result = matrix("run", "cuda", **variables)
    assert result.returncode == 1 and "no distributed test" in result.stderr


@pytest.mark.parametrize("ranks", ["1", "4"])
def test_a_job_keeps_the_status_of_a_run_that_failed(matrix, ranks):
    assert matrix("run", "cuda", FOUND=NEWEST, RANKS=ranks, STATUS="2").returncode == 2


def test_a_job_that_fails_early_leaves_no_old_report(matrix, tmp_path):
    (tmp_path / "reports/cuda.json").write_text("{}")
    assert matrix("run", "cuda").returncode == 4
    assert not (tmp_path / "reports/cuda.json").exists()
