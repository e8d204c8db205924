"""Sets up the projects in projects/, whose tests are written for other harnesses."""

import shutil
from pathlib import Path

PROJECTS = Path(__file__).parent / "projects"
ADOPT = ("--dist-adopt", "--dist-device=cpu", "--dist-stall=0.2")


def add_pytorch(project, *names):
    shutil.copy(PROJECTS / "pytorch" / "bases.py", project.folder)
    for name in names:
        shutil.copy(PROJECTS / "pytorch" / f"{name}.py", project.folder / f"test_torch_{name}.py")


def add_deepspeed(project, *names):
    source = PROJECTS / "deepspeed"
    shutil.copy(source / "harness.py", project.folder)
    shutil.copy(source / "hooks.py", project.folder / "conftest.py")
    installed = project.folder / "site-packages"
    installed.mkdir(exist_ok=True)
    (installed / "library.py").write_text("import os\nKEPT = os.getenv('ADOPTED_OF_A_LIBRARY')")
    (project.folder / "pytest.ini").write_text("[pytest]\npythonpath = site-packages")
    for name in names:
        shutil.copy(source / f"{name}.py", project.folder / f"test_ds_{name}.py")


def add_imports(project):
    """Files whose imports have effects. `another` is collected first, and `zlast` last."""
    source = PROJECTS / "imports"
    shutil.copy(source / "hooks.py", project.folder / "conftest.py")
    for name in ("shared", "late"):
        shutil.copy(source / f"{name}.py", project.folder)
    for name in ("another", "own", "plain", "zlast"):
        shutil.copy(source / f"{name}.py", project.folder / f"test_{name}.py")


def left_to_own_harness(run):
    """The reason given for each class, under -v."""
    lines = [line for line in run.output.splitlines() if line.startswith("distparallel: left ")]
    return {line.split("::")[1].split()[0]: line.partition("own harness: ")[2] for line in lines}
