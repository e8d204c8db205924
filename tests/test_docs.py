"""The examples in the README and the manual run as printed, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from inner_run import PATIENCE
from needs import TORCH_RELEASE, needs_sim
from shell import kept_variables

ROOT = Path(__file__).parent.parent
WITH_README = ". ci suites tests/parity pytest_distparallel/sim benchmarks benchmarks/scaling"
PAGES = [
    *(ROOT / folder / "README.md" for folder in WITH_README.split()),
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "more", [[], ["--dist-vary=1", "--dist-checks=all"]], ids=["plain", "varied"]
)
def test_examples_pass(project, more):
    examples = blocks("README.md", "python") + blocks("docs/writing-tests.md", "python")
    project.write(**{f"test_{index}": source for index, source in enumerate(examples)})
    options = "--dist-world-size=4", "--dist-device=cpu", "--dist-strict", "-W", "error"
    if TORCH_RELEASE == "2.8":
        # Its checkpoint writer calls torch's own deprecated Tensor.storage().
        options += "-W", "ignore:TypedStorage is deprecated"
    run = project.run(*options, *more)
    assert run.status == 0
    assert set(run.outcomes.values()) == {"passed"}
    assert len(run.outcomes) >= "".join(examples).count("def test_")


@needs_sim
def test_the_workflows_commands_run(project):
    (workflow,) = blocks("docs/ci.md", "yaml")
    project.write(test_sum=blocks("README.md", "python")[0])
    for arguments in re.findall(r"- run: pytest (.*)", workflow):
        assert project.run(*shlex.split(arguments)).outcomes == {"test_all_reduce": "passed"}

    (command,) = re.findall(r"- run: (distparallel .*)", workflow)
    env = kept_variables() | {"PATH": str(Path(sys.executable).parent)}
    env["GITHUB_STEP_SUMMARY"] = "summary.md"
    subprocess.run(command, shell=True, cwd=project.folder, env=env, check=True, timeout=PATIENCE)
    summary = (project.folder / "summary.md").read_text()
    assert "cpu" in summary and "simulated" in summary
    for uploaded in workflow.partition("path: |")[2].split():
        assert (project.folder / uploaded).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_lists_every_option(pytestconfig):
    options = {name for name in vars(pytestconfig.option) if name.startswith("dist_")}
    page = (ROOT / "docs/reference.md").read_text().partition("## Commands")[0]
    listed = re.findall(r"^\| `--(dist-[a-z-]+)", page, re.M)
    assert {name.replace("-", "_") for name in listed} == options


def test_the_design_page_shows_the_code_that_there_is():
    package = ROOT / "pytest_distparallel"
    source = "".join(file.read_text() for file in package.rglob("*.py"))
    examples = blocks("docs/design.md", "python")
    assert examples and [each for each in examples if each not in source] == []
    files = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/design.md").read_text())
    assert files and [f for f in files if not (any(package.rglob(f)) or (ROOT / f).exists())] == []
