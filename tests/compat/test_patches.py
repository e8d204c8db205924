"""Every patch goes through the registry, which can undo it."""

import os
from types import SimpleNamespace

import pytest
from needs import needs_sim

from pytest_distparallel.compat import patches
from pytest_distparallel.compat.patches import Patch, Where


@pytest.fixture
def patch(monkeypatch):
    monkeypatch.setattr(patches, "DECLARED", [])
    return Patch(Where.RANK, "what", "why")


def test_an_attribute_comes_back_as_it_was_stored(patch):
    class Base:
        static = staticmethod(len)

    class Derived(Base):
        pass

    stored = vars(Base)["static"]
    with patch.set(Derived, "static", 1), patch.set(Base, "static", 2):
        assert (Derived.static, Base.static) == (1, 2)
    assert vars(Base)["static"] is stored and "static" not in vars(Derived)


def test_an_objects_class_comes_back(patch):
    before = type(os.environ)
    with patch.set(os.environ, "__class__", type("Other", (before,), {})):
        assert type(os.environ) is not before
    assert type(os.environ) is before


def test_what_another_library_has_put_over_a_patch_stays(patch):
    owner = SimpleNamespace(name="stock")
    with patch.set(owner, "name", "ours"):
        owner.name = "theirs"
    assert owner.name == "theirs"


def test_an_undo_counts_once_and_leaves_the_registry(patch):
    mapping = {"old": 1}
    undos = [patch.set_item(mapping, "old", 2), patch.set_item(mapping, "new", 3)]
    assert patches.in_force()[:2] == undos[::-1]
    for undo in undos:
        undo()
    assert mapping == {"old": 1} and not set(undos) & set(patches.in_force())
    mapping["new"] = 4
    undos[1]()
    assert mapping["new"] == 4


SEARCH = """
    import signal, sys, types
    import torch
    import pytest_distparallel
    from pytest_distparallel.compat import patches

    OURS = pytest_distparallel.__path__[0]

    def is_ours(value):
        kind = type(value)
        if kind is types.FunctionType:
            return value.__code__.co_filename.startswith(OURS)
        if kind in (staticmethod, types.MethodType, property):
            return is_ours(value.fget if kind is property else value.__func__)
        module = vars(value if issubclass(kind, type) else kind).get("__module__")
        return isinstance(module, str) and module.startswith("pytest_distparallel.")

    def ours_in_others():
        found = {f"signal {n}" for n in signal.valid_signals() if is_ours(signal.getsignal(n))}
        for name, module in list(sys.modules.items()):
            # The script holds the entry point, and `torch.sim` is the device that we register.
            if name.startswith(("pytest_distparallel", "__main__", "search", "torch.sim")):
                continue
            for key, value in list(getattr(module, "__dict__", {}).items()):
                members = list(vars(value).items()) if issubclass(type(value), type) else []
                found |= {f"{name}.{key}.{n}" for n, each in members if is_ours(each)}
                found |= {f"{name}.{key}"} if is_ours(value) else set()
        for operator, key in ("c10d::allreduce_", "BackendSelect"), ("aten::mm", "DeferredInit"):
            if torch._C._dispatch_has_kernel_for_dispatch_key(operator, key):
                found.add(operator)
        return found
"""
ON_A_RANK = """
    import os, traceback, torch, torch.distributed as dist
    from search import ours_in_others, patches

    def test_it(world):
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"), async_op=True).wait()
        torch.ones(1, device=world.device).to("cpu", non_blocking=True)
        torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
        expected = {"threading.Thread.start", "os._exit", "c10d::allreduce_", "aten::mm"}
        assert expected <= ours_in_others()
        # In a child, since the rank needs its patches in order to report.
        if (child := os.fork()) == 0:
            try:
                for undo in patches.in_force():
                    undo()
                left = sorted(ours_in_others()) + patches.in_force()
            except BaseException:
                left = [traceback.format_exc()]
            os.write(1, repr(left).encode())
            os._exit(len(left) > 0)
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=needs_sim)])
def test_undoing_the_registry_leaves_nothing_of_ours_on_a_rank(project, device):
    project.write(search=SEARCH, test_it=ON_A_RANK)
    run = project.run(f"--dist-device={device}", "--dist-world-size=1", "--dist-checks=all")
    assert run.outcomes == {"test_it": "passed"}, run.output


def test_a_run_leaves_nothing_of_ours_in_the_pytest_process(project):
    project.write(
        search=SEARCH,
        conftest="""
            import atexit
            from search import ours_in_others, patches

            def pytest_terminal_summary():
                assert "torch.multiprocessing.start_processes" in ours_in_others()
                atexit.register(lambda: print("left:", [*ours_in_others(), *patches.in_force()]))
        """,
        test_it="def test_it(world): pass",
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=1", "--dist-adopt")
    assert run.status == 0 and "left: []\n" in run.output, run.output
