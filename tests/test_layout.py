"""The source keeps the rules of the layout, and what the user docs show stays where it is."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import layout_rules as rules
import pytest
from package_source import DEFINITIONS, PACKAGE, ROOT, package, parse

from pytest_distparallel.results.known_failures import tomllib


def check(*checkers):
    breaches = sorted({line for checker in checkers for line in checker(package())})
    assert not breaches, "\n" + "\n".join(breaches)


def test_imports_run_one_way():
    check(rules.imports_against_the_layers, rules.import_cycles, rules.impurities_of_verdict)
    assert {module.part for module in package().values()} == set(rules.LAYERS)


def test_only_devices_knows_vendors():
    check(rules.vendors_outside_devices)


def test_only_internals_patches_or_touches_private_names():
    check(rules.patches_outside_internals, rules.private_names_outside_internals)


def test_files_and_modules_named_in_strings_exist():
    check(rules.missing_files_named_in_strings)


def test_the_wheel_has_every_package():
    # An editable install finds a package that is not listed.
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    files = [*ROOT.glob("pytest_distparallel/**/__init__.py"), *ROOT.glob("suites/**/__init__.py")]
    found = [".".join(path.parent.relative_to(ROOT).parts) for path in files]
    assert set(listed) == {re.sub("^suites", "pytest_distparallel.suites", name) for name in found}


def test_the_page_of_patches_is_in_step_with_internals():
    listed = set(re.findall(r"`(of_\w+\.\w+)`", (ROOT / "docs/patches.md").read_text()))
    defined = {
        f"{name.rpartition('.')[2]}.{node.name}"
        for name, module in package().items()
        for node in module.tree.body
        if module.part == "internals" and isinstance(node, DEFINITIONS)
    }
    assert not sorted(set(rules.patchers(package())) - listed), "add these to the page"
    assert not sorted(listed - defined), "the page names these, and they are gone"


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


# The rules themselves, on small packages

OTHERS = {
    "__init__.py": "",
    "world.py": "",
    "devices.py": "",
    "internals/of_x.py": "import os, time, zlib",
    "wire/clock.py": "import time",
    "wire/relay.py": "from . import clock",
    "wire/mixed.py": """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            import pytest
        def pure(): pass
        def skip(): import pytest
        def indirect(): skip()
    """,
    "rank/__init__.py": "",
    "rank/link.py": "import pytest_distparallel.rank.other",
    "rank/other.py": "",
    "host/fork.py": "",
}


def breaches(checker, file, source):
    return list(checker(parse(OTHERS | {file: source.replace("@", PACKAGE)})))


def samples(checker, file, *, wrong=(), right=()):
    return [
        pytest.param(checker, file, source, source in wrong, id=f"{checker.__name__}-{file}-{n}")
        for n, source in enumerate([*wrong, *right])
    ]


SAMPLES = [
    *samples(
        rules.imports_against_the_layers,
        "rank/x.py",
        wrong=[
            "import @.host.fork",
            "from ..host import fork",
            "def f(): from @.host.fork import fork",
            "if TYPE_CHECKING: from @.host import fork",
            "import importlib; importlib.import_module('@.host.fork')",
        ],
        right=["from @ import devices, World", "from . import link"],
    ),
    *samples(
        rules.imports_against_the_layers,
        "sim/x.py",
        wrong=["from @ import devices"],
        right=["from @ import Device, world", "from @.internals import of_x"],
    ),
    *samples(rules.imports_against_the_layers, "internals/x.py", wrong=["from @ import world"]),
    *samples(rules.imports_against_the_layers, "unplaced/x.py", wrong=[""]),
    *samples(
        rules.import_cycles,
        "rank/other.py",
        wrong=["def f(): from @.rank.link import Link"],
        right=["from @.rank import NAME"],
    ),
    *samples(
        rules.impurities_of_verdict,
        "verdict/x.py",
        wrong=[
            "def f(): import torch.distributed",
            "from typing import TYPE_CHECKING\nif TYPE_CHECKING: import pytest",
            "from time import monotonic",
            "import os; os.fork()",
            "from @.wire import relay",
            "from @.internals.of_x import time",
            "from @.internals.of_x import os; os.fork()",
            "from @.wire.mixed import skip",
            "from @.wire.mixed import indirect",
            "from @.wire import mixed; mixed.skip()",
        ],
        right=[
            "import os, signal; os.path.join, signal.Signals",
            "from @.wire.mixed import pure",
            "from @.internals.of_x import zlib",
        ],
    ),
    *samples(
        rules.vendors_outside_devices,
        "rank/x.py",
        wrong=[
            "torch.cuda.synchronize()",
            "from torch.distributed import ProcessGroupNCCL",
            "def f(has_xpu): pass",
            "NAMES = ['cpu:gloo']",
            "os.environ['HIP_VISIBLE_DEVICES']",
            "'NCCL error' in text",
            "text.startswith(('CUDA error', 'other'))",
            "import re; re.compile('by (gloo|mpi)')",
        ],
        right=["'''Gloo.'''  # NCCL", "print('as on NCCL')", "inputs = compile(ship, 'cpu')"],
    ),
    *samples(
        rules.vendors_outside_devices,
        "sim/x.py",
        wrong=["backend == 'nccl'"],
        right=["Simccl(ProcessGroupGloo)"],
    ),
    *samples(rules.vendors_outside_devices, "internals/x.py", wrong=["torch.cuda"]),
    *samples(rules.vendors_outside_devices, "devices.py", right=["torch.cuda"]),
    *samples(
        rules.private_names_outside_internals,
        "rank/x.py",
        wrong=[
            "from _pytest import runner",
            "from torch import _C",
            "import torch.utils._pytree as tree",
            "item._request",
            "from @.internals.of_x import os; os.environ._data",
            "getattr(item, '_request')",
            "MODULES = ['torch._dynamo']",
            "class A:\n def __init__(self, item): self._request = item._request",
            "from torch import nn\nclass A(nn.Module):\n def f(self): self._modules",
        ],
        right=[
            "import os, sys; os._exit, sys._getframe, pair._fields, pair.__class__",
            "class A:\n def f(self): self._x = getattr(self, '_x')",
            "class A:\n _x = 1\nA._x",
            "class A:\n _x = 1\n def __eq__(self, other): self._x == other._x",
        ],
    ),
    *samples(rules.private_names_outside_internals, "internals/x.py", right=["item._request"]),
    *samples(
        rules.patches_outside_internals,
        "rank/x.py",
        wrong=[
            "import torch.distributed as dist; dist.Work.wait = f",
            "from torch import Tensor; cls = Tensor; del cls.item",
            "import os; setattr(os, name, f)",
            "import os; vars(os)['getcwd'] = f",
            "import os; vars(os).update(getcwd=f)",
            "import os; os.environ = {}",
            "import sys; module = sys.modules.get(name); module.f = f",
            "import sys; sys.modules['torch'] = None",
            "import torch; torch.registry['a'].append(f)",
            "from @.internals.of_x import os; os.getcwd = f",
            "thing.__class__ = Watching",
            "import pytest; pytest.MonkeyPatch()",
            "from unittest import mock",
            "import torch; torch.library.Library('c10d', 'IMPL')",
        ],
        right=[
            "import os, sys; os.environ['A'] = 'b'; sys.path.append('.'); sys.stdout = file",
            "import torch; x = torch.ones(1); x.grad = None; x[0] = 1",
            "import numpy; numpy.append(a, b)",
        ],
    ),
    *samples(rules.patches_outside_internals, "internals/x.py", right=["import os; os.f = f"]),
    *samples(
        rules.patchers,
        "internals/x.py",
        wrong=[
            "def f(cls): cls.run = g",
            "def f(module): vars(module).update(a=1)",
            "import os\ndef f(): _g()\ndef _g(): os.getcwd = h",
        ],
        right=["def f(item): return item._request", "class A:\n def f(self): self.x = 1"],
    ),
    *samples(
        rules.missing_files_named_in_strings,
        "wire/x.py",
        wrong=[
            "name = '@.rank.gone'",
            "name = 'distparallel/gone/'",
            "name = '@.suites.gone'",
            r"pattern = r'/pluggy/|/@/rank/(link|gone)\.py'",
            "pattern = '/@/(?!suites/|gone/)'",
        ],
        right=[r"names = '@.rank.link', '@.', r'/@/(?!suites/)|/@/rank/(link|other)\.py'"],
    ),
]


@pytest.mark.parametrize(("checker", "file", "source", "is_found"), SAMPLES)
def test_a_rule_finds_what_it_should_and_no_more(checker, file, source, is_found):
    assert bool(breaches(checker, file, source)) == is_found, source
