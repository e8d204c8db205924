"""Each program has the same outcomes, and leaves the same files, under torchrun and by default."""

import gzip
import shutil
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from inner_run import TWO_TEMPLATES, Project, Run

PROGRAMS = Path(__file__).parent / "programs"
TWO = ("--dist-device=cpu", "--dist-world-size=2")
AS_USERS_HAVE_IT = TWO_TEMPLATES | {"GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def project_with(folder, program):
    folder.mkdir()
    for name in ("saving", "plain_world"):
        shutil.copy(PROGRAMS / f"{name}.py", folder)
    shutil.copy(PROGRAMS / f"{program}.py", folder / f"test_{program}.py")
    if (hooks := PROGRAMS / f"{program}_hooks.py").exists():
        shutil.copy(hooks, folder / "conftest.py")
    return Project(folder)


def under_torchrun(project, *arguments):
    command = [*TORCHRUN, "-m", "pytest", "-p", "plain_world", *arguments]
    return Run(command, project.folder, AS_USERS_HAVE_IT).finish()


def outcomes_of_ranks(project):
    outcomes = {}
    for file in project.folder.glob("outcomes*"):
        for name, outcome in map(str.split, file.read_text().splitlines()):
            outcomes[name] = "failed" if outcomes.get(name) == "failed" else outcome
    return outcomes


def files_of(project):
    def read(path):
        if path.suffix == ".zip":
            return zipfile.Path(path, "member").read_text()
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_text()

    return {path.name: path.is_dir() or read(path) for path in (project.folder / "out").iterdir()}


def properties_of(run):
    found = (each.attrib for each in ElementTree.parse(run.junit).iter("property"))
    return {each["name"]: each["value"] for each in found if not each["name"].startswith("dist_")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "method", "failures", "files"),
    [("forked", "fork", 7, 26), ("by_rank", "forkserver", 3, 4), ("owning", "spawn", 0, 9)],
)
def test_a_program(tmp_path, program, method, failures, files):
    theirs, ours = (project_with(tmp_path / name, program) for name in ("theirs", "ours"))
    assert under_torchrun(theirs).status == 0
    run = ours.run(*TWO, env=AS_USERS_HAVE_IT)
    assert f"start method {method}," in run.output
    assert run.outcomes == outcomes_of_ranks(theirs)
    assert files_of(ours) == files_of(theirs)
    assert (list(run.outcomes.values()).count("failed"), len(files_of(ours))) == (failures, files)
    assert run.status == bool(failures)
    if program == "forked":
        check_what_is_said(run)


def check_what_is_said(run):
    assert properties_of(run) == {
        "cycle": "{'$message': (1, 2), 'again': {...}}",
        "keys": "{1: (2, None), '$message': 'Stop'}",
        "loss": "1.5",
    }
    assert "the loss diverged" in run.output
    assert "ValueError: invalid literal for int() with base 10: 'only reported'" in run.output
    assert 'waiting for rank 1 to finish the thread "Thread-' in run.output
    assert "to finish a teardown" in run.output
    told = {n: c.text.partition("Nothing seeded ")[2].split(",")[0] for n, c in run.cases.items()}
    assert {name: generator for name, generator in told.items() if generator} == {
        "test_coin_on_each_rank[random]": "random",
        "test_coin_on_each_rank[numpy]": "numpy",
        "test_coin_on_each_rank[torch]": "torch",
        "test_missing_broadcast": "torch",
        "test_missing_all_reduce": "torch",
    }


CRASHES = ["test_exit_handler", "test_finalizer", "test_native_destructor"]


@pytest.mark.slow
@pytest.mark.parametrize("crash", CRASHES)
def test_a_crash_at_exit_fails_the_run(tmp_path, crash):
    project = project_with(tmp_path / "both", "crashes")
    run = project.run(*TWO, "-k", crash)
    assert (run.status, run.outcomes) == (1, {crash: "error"})
    assert "ranks 0, 1 died while shutting down: SIGABRT" in run.cases[crash].text


@pytest.mark.slow
@pytest.mark.parametrize(
    "crash", [*(pytest.param(c, marks=pytest.mark.exhaustive) for c in CRASHES[:2]), CRASHES[2]]
)
def test_as_it_does_under_torchrun(tmp_path, crash):
    project = project_with(tmp_path / "theirs", "crashes")
    run = under_torchrun(project, "-k", crash)
    assert (run.status, outcomes_of_ranks(project)) == (1, {crash: "passed"})
    assert "SIGABRT" in run.output


@pytest.mark.slow
def test_adopted_workers_are_like_those_of_spawn(tmp_path):
    theirs, ours = (project_with(tmp_path / name, "workers") for name in ("theirs", "ours"))
    own = theirs.run(env=AS_USERS_HAVE_IT)
    adopted = ours.run("--dist-device=cpu", "--dist-adopt", env=AS_USERS_HAVE_IT)
    assert "5 tests adopted, 0 watched" in adopted.output
    assert adopted.outcomes == own.outcomes
    assert list(own.outcomes.values()) == ["failed"] * 2 + ["passed"] * 3
    assert files_of(ours) == files_of(theirs)
