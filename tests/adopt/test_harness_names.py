"""Fails when a private name of PyTorch's harnesses moves."""

import ast
import importlib.util
from pathlib import Path

import pytest
from needs import TORCH_RELEASE
from packaging.version import Version

from pytest_distparallel.adopt import pytorch_harness


def parse(module):
    """Parsed, since importing the harness freezes torch's flags for every later test."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    return ast.parse((torch.parent / f"{module.replace('.', '/')}.py").read_text())


@pytest.fixture(scope="module")
def source():
    return parse(pytorch_harness.MODULE)


def names_in(source, class_names):
    """The methods of the one class that has such a name, and the attributes that they use."""
    (cls,) = [n for n in source.body if isinstance(n, ast.ClassDef) and n.name in class_names]
    methods = {
        node.name: [argument.arg for argument in node.args.args[1:]]
        for node in cls.body
        if isinstance(node, ast.FunctionDef)
    }
    return methods, {node.attr for node in ast.walk(cls) if isinstance(node, ast.Attribute)}


def test_multi_process_test_case(source):
    methods, used = names_in(source, pytorch_harness.PER_TEST)
    assert methods["_start_processes"] == ["proc"]
    assert methods["_join_processes"] == ["fn"]
    assert methods["_run"] == ["rank", "test_name", "file_name", "parent_pipe"]
    assert methods["run_test"] == ["test_name", "parent_pipe"]
    assert {*pytorch_harness.PER_TEST_MACHINERY, *pytorch_harness.STARTING} <= methods.keys()
    assert {"_current_test_name", "destroy_pg_upon_exit"} <= methods.keys()
    assert {"skip_return_code_checks", "special_return_code_checks", "file_name"} <= used
    assert {"processes", "pid_to_pipe"} <= used


def test_continuous_test(source):
    methods, used = names_in(source, pytorch_harness.PER_CLASS)
    assert methods["_spawn_processes"] == ["world_size"]
    assert methods["_init_pg"] == ["rank", "world_size", "rdvz_file"]
    assert methods["_run_test_given_id"] == ["test_id"]
    assert {"processes", "task_queues", "completion_queues", "rdvz_file", "timeout"} <= used
    # torch 2.8 starts the workers in setUpClass, and has neither name.
    lazy = "_ensure_processes_spawned"
    assert {*pytorch_harness.PER_CLASS_MACHINERY} - {lazy, "_cleanup_worker"} <= methods.keys()
    assert ("_cleanup_worker" in methods) == (Version(TORCH_RELEASE) >= Version("2.16"))
    assert (lazy in methods) == ("_processes_spawned" in used)


@pytest.mark.parametrize(
    ("module", "function", "variable"),
    [
        (pytorch_harness.MODULE, "get_timeout", "TEST_SKIPS"),
        (pytorch_harness.UTILITIES, "set_rng_seed", "SEED"),
    ],
)
def test_module_names(module, function, variable):
    source = parse(module)
    functions = {node.name for node in source.body if isinstance(node, ast.FunctionDef)}
    assigned = {ast.unparse(n.targets[0]) for n in source.body if isinstance(n, ast.Assign)}
    assert function in functions
    assert variable in assigned
