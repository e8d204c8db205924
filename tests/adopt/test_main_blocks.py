"""--dist-all points a file that makes its group only under `__main__` to `distparallel run`."""

import pytest

from pytest_distparallel.adopt.main_blocks import makes_group_only_under_main

MAKE = "dist.init_process_group()"
MAIN = "\nif __name__ == '__main__':\n    "
SET_UP = f"def setup(): {MAKE}\n"


@pytest.mark.parametrize(
    "source",
    [
        MAIN + MAKE,
        f"if '__main__' == __name__ and ready: {MAKE}",
        f"{SET_UP}def main(): setup(); main(){MAIN}main()",
        f"def main(): {MAKE}\ndef test_it(): other.main(){MAIN}main(); test_it()",
        f"class Trainer:\n    def __init__(self): {MAKE}{MAIN}Trainer()",
        f"from torch.distributed import init_process_group as init{MAIN}init()",
        f"{MAIN}init_device_mesh('cpu', (2,))",
    ],
)
def test_only_under_main(source):
    assert makes_group_only_under_main(source)


@pytest.mark.parametrize(
    "source",
    [
        f"{MAIN}unittest.main()",
        f"{SET_UP}{MAIN}unittest.main()",
        f"{SET_UP}setup(){MAIN}setup()",
        f"{SET_UP}def test_it(): setup(){MAIN}test_it()",
        f"{SET_UP}def check_it(): setup(){MAIN}setup()",
        f"@pytest.fixture(autouse=True)\n{SET_UP}{MAIN}setup()",
        f"class Sum(unittest.TestCase):\n    def setUp(self): {MAKE}{MAIN}run(Sum)",
        f"{MAIN}{MAKE}\nelse:\n    {MAKE}",
        f"if __name__ != '__main__': {MAKE}",
        f"{SET_UP}{MAIN}mp.spawn(setup)",
    ],
)
def test_not_only_under_main(source):
    assert not makes_group_only_under_main(source)


SCRIPT = f"import pytest, torch.distributed as dist\ndef main(): {MAKE}{MAIN}main()\n"
TESTS = """
def test_needs_the_group():
    dist.barrier()

def test_unrelated():
    assert "ValueError: Default process group has not been initialized" == ""

def test_with_a_fixture(group):
    dist.destroy_process_group()
    dist.barrier()
"""
CONFTEST = """
    import pytest, torch.distributed as dist

    @pytest.fixture
    def group():
        dist.init_process_group("gloo")
"""


@pytest.mark.parametrize("xdist", [(), ("-p", "xdist", "-n1")], ids=["alone", "xdist"])
def test_hints(project, xdist):
    files = {"test_a b": SCRIPT + TESTS, "test_deselected": SCRIPT + "def test_not(): pass"}
    project.write(conftest=CONFTEST, train=SCRIPT, **files)
    options = "--dist-all", "--dist-device=cpu", "--dist-world-size=2", "-k", "not test_not"
    run = project.run(*options, *xdist, "train.py", *(f"{name}.py" for name in files))
    command = "distparallel run -- torchrun --nproc-per-node=2 "
    assert list(run.outcomes.values()) == ["failed"] * 3
    assert [name for name, case in run.cases.items() if command in case.text] == [
        "test_needs_the_group"
    ]
    assert f"{command}'test_a b.py'\n" in run.output
    assert f"{command}train.py\n" in run.output
    assert run.output.count(command) == 2
