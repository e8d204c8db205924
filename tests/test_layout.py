"""The rules of the layout that import-linter and ruff cannot state, and the released names."""

import ast
import importlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_distparallel
from pytest_distparallel.protocol import stacks

PACKAGE, FOLDER = "pytest_distparallel", Path(pytest_distparallel.__file__).parent
SOURCES = {f.relative_to(FOLDER).as_posix(): f.read_text("utf-8") for f in FOLDER.rglob("*.py")}

VENDOR = re.compile(
    r".*(cuda|cudnn|cublas|nvml|nvidia|rocm|xpu|ipex|mkldnn|gloo).*|[a-z]*ccl"
    r"|amd|hip|intel|mps|mtia|hpu|npu|xla|mpi|ucc"
)


def vendors_in(source):
    """In names and in strings of one word. Messages and comments may speak of any vendor."""
    fields = ("id", "attr", "arg", "name", "asname", "module", "value")
    texts = (getattr(node, field, None) for node in ast.walk(ast.parse(source)) for field in fields)
    # The last is DeepSpeed's name for any accelerator.
    names = {t for t in texts if isinstance(t, str) and not re.search(r"[ `]|requires_cuda_env", t)}
    words = (word for name in names for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
    return set(filter(VENDOR.fullmatch, map(str.lower, words)))


def test_only_devices_knows_vendors():
    # sim/ is a port, and stands in for the vendors' own code. name_check.py lists its names.
    ports = "sim/", "compat/name_check.py"
    found = {file: vendors_in(text) for file, text in SOURCES.items() if not file.startswith(ports)}
    assert {"cuda", "nccl", "xpu"} <= found.pop("devices.py")
    assert {file: vendors for file, vendors in found.items() if vendors} == {}


def test_modules_and_files_that_are_named_in_strings_exist():
    modules = set(re.findall(rf'"({PACKAGE}\.[\w.]*\w)"', "".join(SOURCES.values())))
    assert modules and all(map(importlib.util.find_spec, modules))
    assert all((FOLDER / part).exists() for part in stacks._IN_OURS if part != "suites/")


# What the user docs show. The suites are public as tests to run, and their helpers are not.
RELEASED = {
    "": ["Device", "World", "WrongResult", "unsupported"],
    ".parity": [
        "CannotCompare",
        "Fused",
        "NearTieWarning",
        "Reference",
        "Shards",
        "WeakCheckWarning",
    ],
}
SUITES = [
    "collectives",
    "context_parallel",
    "debug",
    "expert_parallel",
    "hybrid",
    "megatron",
    "models",
    "pipeline",
    "tensor_parallel",
]


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_can_be_imported(module):
    imported = importlib.import_module(PACKAGE + module)
    assert [name for name in RELEASED[module] if not hasattr(imported, name)] == []


@pytest.mark.parametrize("suite", SUITES)
def test_released_suites_can_be_imported(suite):
    importlib.import_module(f"{PACKAGE}.suites.{suite}")


def test_the_released_command_runs():
    command = [Path(sys.executable).with_name("distparallel"), "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(name in usage for name in ("baseline", "compare", "doctor", "matrix"))
