"""An adopted worker has the effects of its own imports, made with its own variables."""

import shutil

import pytest
from adopted_projects import ADOPT, PROJECTS, add_imports, left_to_own_harness

pytest.importorskip("expecttest", reason="PyTorch's harness imports it")

SEEDED = """
import os, random, harness, torch

torch.manual_seed(7)

class TestSeeded(harness.DistributedTest):
    def test_own_seed_stays(self):
        assert torch.initial_seed() == 7
        assert random.random() == random.Random(int(os.environ["RANK"])).random()
"""
UNSEEDED = """
import random, harness, torch

class TestUnseeded(harness.DistributedTest):
    def test_others_seeds_go(self):
        assert torch.initial_seed() not in (7, 11)
        assert random.random() != random.Random(11).random()
"""
# torch refuses to define an operator twice.
REGISTERS = """
import os, torch
from bases import Continuous
from torch.testing._internal.common_distributed import MultiProcessTestCase

torch.library.define("adopted::once", "() -> ()")
torch.set_printoptions(precision=2)
SHADE = os.environ.get("ADOPTED_SHADE")

class TestRegisters(MultiProcessTestCase):
    world_size = 1

    def setUp(self):
        super().setUp()
        if "changed" in self.id():
            os.environ["ADOPTED_SHADE"] = "dark"
            self.addCleanup(os.environ.pop, "ADOPTED_SHADE")
        self._spawn_processes()

    def test_first_import_stands(self):
        assert torch.is_grad_enabled()
        assert str(torch.tensor(0.25)) == "tensor(0.25)"

    def test_changed_variable(self):
        assert SHADE == "dark"

class TestClassRegisters(Continuous):
    world_size = 1
    backend_str = staticmethod(lambda *device: "gloo")

    @classmethod
    def setUpClass(cls):
        os.environ["ADOPTED_SHADE"] = "light"
        cls.addClassCleanup(os.environ.pop, "ADOPTED_SHADE")
        super().setUpClass()

    def test_changed_for_the_class(self):
        assert SHADE == "light"

    def test_still_changed_for_the_class(self):
        assert SHADE == "light"
"""
WITH_LIBRARIES = """
import os, harness, pytest
import base, leaf

class TestLibraries(harness.DistributedTest):
    world_size = 1

    @pytest.fixture
    def variable(self, request, monkeypatch):
        monkeypatch.setenv(request.param, "new")
        return request.param

    @pytest.mark.parametrize("variable", ["OF_LEAF", "OF_BASE"], indirect=True)
    def test_library_reads(self, variable):
        assert "OWN_HARNESS" in os.environ if variable == "OF_BASE" else leaf.VALUE == "new"
"""
LIBRARIES = {"src/leaf.py": "OF_LEAF", "site-packages/base.py": "OF_BASE"}
ISOLATED = ["test_own_effects_stay", "test_only_own_imports_count"]


@pytest.fixture(scope="module")
def run(module_project):
    add_imports(module_project)
    shutil.copy(PROJECTS / "deepspeed" / "harness.py", module_project.folder)
    module_project.write(test_seeded=SEEDED, test_unseeded=UNSEEDED, test_uses=WITH_LIBRARIES)
    for file, variable in LIBRARIES.items():
        (path := module_project.folder / file).parent.mkdir()
        path.write_text(f"import os; VALUE = os.getenv('{variable}')")
    # The plugin is to see torch being imported, and which variables that reads.
    return module_project.run(
        *ADOPT, "-v", "-o", "pythonpath=src site-packages", new_interpreter=True
    )


@pytest.mark.parametrize("name", [*ISOLATED, "test_own_seed_stays", "test_others_seeds_go"])
def test_a_worker_has_the_effects_of_its_own_imports_only(run, name):
    assert run.outcomes[name] == "passed"


def test_a_look_at_a_launchers_variable_leaves_workers_forkable(run):
    assert "start method fork," in run.output
    assert "fork servers" not in run.output


def test_only_an_installed_library_keeps_the_old_value_of_a_variable(run):
    assert run.outcomes["test_library_reads[OF_LEAF]"] == "passed"
    assert run.outcomes["test_library_reads[OF_BASE]"] == "passed"
    assert left_to_own_harness(run) == {
        "TestLibraries": "OF_BASE was changed after collection, and is read when a process starts"
    }


@pytest.mark.slow
def test_the_same_holds_on_spawned_ranks(project):
    add_imports(project)
    run = project.run(*ADOPT, "--dist-start-method=spawn", "-k", ISOLATED[1])
    assert run.outcomes == {ISOLATED[1]: "passed"}
    assert "adopted, 0 watched" in run.output


@pytest.mark.slow
def test_a_module_that_cannot_be_imported_twice(project):
    shutil.copy(PROJECTS / "pytorch" / "bases.py", project.folder)
    project.write(test_a="import torch; torch.set_grad_enabled(False)", test_registers=REGISTERS)
    run = project.run(*ADOPT, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert list(run.outcomes.values()) == ["passed"] * 4
    assert "adopted, 0 watched" in run.output
