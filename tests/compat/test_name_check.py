"""A private name that has moved is found at start-up, and costs one line."""

import ast
import importlib
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from shell import kept_variables

from pytest_distparallel.comms import groups
from pytest_distparallel.compat import name_check
from pytest_distparallel.compat.name_check import Name

CPU = "--dist-device=cpu", "--dist-world-size=2"
C10D = "import torch.distributed.distributed_c10d as c10d\n"
NEW_GROUP = """
    import pytest, torch.distributed as dist

    def test_it(world):
        dist.barrier(dist.new_group([0, 1]))
"""


def test_every_name_is_there_once_its_module_is_loaded():
    """In a process of its own, since importing torch's harness freezes its flags."""
    script = """if True:
        import importlib
        from pytest_distparallel.compat import name_check
        names = [n for feature in name_check.FEATURES for n in name_check.needed_names(feature)]
        faults = {(str(name), name_check.fault_of(name)) for name in names}
        for name in names:
            importlib.import_module(name.module)
            faults.add((str(name), name_check.fault_of(name)))
        print([fault for fault in faults if fault[1]])
    """
    result = subprocess.run(
        [sys.executable, "-c", script], env=kept_variables(), capture_output=True, text=True
    )
    assert result.stdout == "[]\n", result.stderr


# Libraries that a run need not have, whose names their own tests exercise.
OPTIONAL = re.compile(r"integrations/|adopt/deepspeed")
# Python's manual has these, or they are of a public class or an operator, or ours.
NO_RISK = {"_exit", "_getframe", "_current_frames", "_fields", "_softmax", "_log_softmax"}
NO_RISK |= {"_torchdynamo_disable", "_semlock", "_comm_ptr"}


def others_names_in(tree):
    ours = {"self", "cls", *(node.name for node in tree.body if isinstance(node, ast.ClassDef))}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) if ast.unparse(owner) not in ours:
                yield name
            case ast.ImportFrom(module, names) if not module.startswith("pytest_distparallel"):
                yield from (*module.split("."), *(each.name for each in names))
            case ast.Import(names):
                yield from (part for each in names for part in each.name.split("."))


def test_every_private_name_in_use_is_listed():
    listed = {
        part
        for feature in name_check.FEATURES
        for name in feature.names
        for part in str(name).split(".")
    }
    used = set()
    package = Path(name_check.__file__).parents[1]
    for file in package.rglob("*.py"):
        if not OPTIONAL.match(file.relative_to(package).as_posix()):
            used |= set(others_names_in(ast.parse(file.read_text("utf-8"))))
    private = {name for name in used if re.match(r"_[^_]", name)} - {"_thread"}
    assert private - listed - NO_RISK == set()


def test_what_is_read_of_a_new_group_is_checked():
    (name,) = [n for n in name_check.CHECKS.names if n.path == "_new_process_group_helper"]
    assert tuple(name.parameters) == groups.GroupRequest._fields


@pytest.mark.parametrize(
    ("function", "use", "fault"),
    [
        (lambda a: 0, {"arguments": 1}, None),
        (lambda a, b=0: 0, {"arguments": 1}, None),
        (lambda a, b: 0, {"arguments": 1}, "takes (a, b)"),
        (lambda a, b: 0, {"arguments": 1, "optional_parameters": ["b"]}, None),
        (lambda a: 0, {"arguments": 1, "optional_parameters": ["b"]}, None),
        (lambda a: 0, {"arguments": 1, "parameters": ["b"]}, "takes (a)"),
        (lambda *a, **k: 0, {"arguments": 1, "parameters": ["b"]}, None),
        (lambda new, b: 0, {"parameters": ["b"]}, None),
        (lambda a: 0, {"parameters": ["b"]}, "takes (a)"),
        (None, {"arguments": 1}, "is not a function"),
        (torch._C._dispatch_has_kernel_for_dispatch_key, {"arguments": 2}, None),
        (torch._C._dispatch_has_kernel_for_dispatch_key, {"arguments": 1}, "takes (arg0, arg1)"),
        (torch._C._dispatch_get_all_op_names, {"arguments": 1}, "takes ()"),
    ],
)
def test_signatures(monkeypatch, function, use, fault):
    monkeypatch.setitem(sys.modules, "library", types.SimpleNamespace(function=function))
    assert name_check.fault_of(Name("library", "function", **use)) == fault


def test_a_module_that_is_not_loaded_is_read_and_stays_so(tmp_path, monkeypatch):
    (tmp_path / "unloaded").mkdir()
    (tmp_path / "unloaded/__init__.py").write_text("raise SystemExit")
    (tmp_path / "unloaded/part.py").write_text("_kept = new_name = _moved_on = 1")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    found = {
        path: name_check.fault_of(Name("unloaded.part", path))
        for path in ("_kept", "_name", "_moved")
    }
    assert found == {"_kept": None, "_name": "is missing", "_moved": "is missing"}
    assert name_check.fault_of(Name("unloaded.gone", "_kept")) == "is missing"


@pytest.mark.parametrize(
    ("version", "is_newer"),
    [("2.9.1", False), ("2.99.0.dev20300101+cpu", True), ("2.99.0a0+git12ab", True), ("3.0", True)],
)
def test_which_torch_is_newer(version, is_newer):
    assert name_check.is_newer_than_tested("torch", version) == is_newer
    assert not name_check.is_newer_than_tested("torch", name_check.NEWEST_TESTED["torch"] + ".9")


def test_a_newer_torch_is_tried_and_the_header_says_so(project):
    fallen_behind = f"import {name_check.__name__} as r; r.NEWEST_TESTED['torch'] = '2.0'"
    project.write(conftest=fallen_behind, test_it=NEW_GROUP)
    run = project.run(*CPU, "--dist-strict", "-q")
    assert run.outcomes == {"test_it": "passed"}
    assert "distparallel: this torch is newer than any tested" in run.output


def only_error(run):
    assert run.status == pytest.ExitCode.USAGE_ERROR
    (line,) = [line for line in run.output.splitlines() if "rror" in line.lower()]
    return line


def test_a_changed_signature_gives_one_line_and_its_way_round_works(project):
    change = "c10d._get_split_source = lambda group, requested_backend, device: None"
    project.write(conftest=C10D + change, test_it=NEW_GROUP)
    line = only_error(project.run(*CPU))
    assert "distributed_c10d._get_split_source takes (group, requested_backend, device)" in line
    assert "pass --dist-checks=off" in line
    run = project.run(*CPU, "--dist-checks=off")
    assert run.outcomes == {"test_it": "passed"}
    is_newer = name_check.is_newer_than_tested("torch", torch.__version__)
    assert ("newer than any tested" in run.output) == is_newer


def test_another_plugins_wrappers_do_no_harm(project):
    project.write(
        conftest="""
            import importlib, torch.distributed as dist

            def wrap(owner, name):
                function = getattr(owner, name)
                setattr(owner, name, lambda *args, **kwargs: function(*args, **kwargs))

            wrap(importlib.import_module("torch.distributed.rendezvous"), "_create_c10d_store")
            wrap(dist.ProcessGroup, "allreduce")
        """,
        test_it="""
            import pytest, torch, torch.distributed as dist

            @pytest.mark.world(init_process_group=False, checks="all")
            def test_it():
                dist.init_process_group("gloo")
                work = dist.all_reduce(x := torch.ones(1), async_op=True)
                x.sum()
                work.wait()
        """,
    )
    assert "a result was read before its wait()" in project.run(*CPU).cases["test_it"].text


def test_parity_checks_its_names_as_it_is_imported(project):
    project.write(
        conftest="from torch._library import custom_ops; del custom_ops.CustomOpDef",
        test_it="import pytest_distparallel.parity",
    )
    assert "ImportError: torch._library.custom_ops.CustomOpDef is missing" in project.run().output


def test_a_name_that_every_rank_needs(project):
    project.write(
        conftest="import torch; del torch._C._len_torch_function_stack", test_it=NEW_GROUP
    )
    line = only_error(project.run(*CPU, "--dist-checks=off"))
    assert "torch._C._len_torch_function_stack is missing in torch" in line


def test_a_name_stops_only_a_run_that_needs_it(project):
    project.write(
        conftest="import torch; del torch._C._has_storage",
        test_it=NEW_GROUP,
    )
    assert project.run(*CPU, "--dist-checks=off").outcomes == {"test_it": "passed"}
    assert "_has_storage is missing" in only_error(project.run(*CPU))


def test_ranks_are_replaced_if_dtensors_caches_are_out_of_reach(project):
    project.write(
        conftest="from torch.distributed.tensor import _random; del _random._rng_tracker",
        test_it="""
            import pytest

            seen = []

            @pytest.mark.parametrize("turn", range(2))
            def test_it(world, turn):
                assert not seen
                seen.append(turn)
        """,
    )
    run = project.run(*CPU)
    assert list(run.outcomes.values()) == ["passed"] * 2
    assert "_rng_tracker is missing in torch" in run.output
    assert "so ranks that have imported DTensor are replaced" in only_error(
        project.run(*CPU, "--dist-strict")
    )
