"""A spawned rank runs a test as the pytest process would, or the run is refused."""

import collections.abc
import dataclasses
import subprocess
import sys

import pytest
from inner_run import Run

from pytest_distparallel.launch import recipe
from pytest_distparallel.launch.parameter_order import show, sources_of
from pytest_distparallel.protocol.specs import PluginAddress

ONE = ("-p", "distparallel", "--dist-device=cpu", "--dist-world-size=1")
LAUNCHER = """
    import sys, warnings, pytest

    class FromScript:
        @pytest.fixture
        def from_script(self):
            pass

    class Holder:
        def __init__(self):
            self.seen = []

        def pytest_runtest_setup(self, item):
            self.seen.append(item)

    if __name__ == "__main__":
        import as_module
        warnings.filterwarnings("error", "set in code")
        warnings.simplefilter("ignore", (ImportWarning, UnicodeWarning))
        plugins = [Holder()] if "holder" in sys.argv else [FromScript(), as_module, "by_name"]
        sys.exit(pytest.main(sys.argv[2:], plugins=plugins))
"""


def launch(project, flags, which, *arguments):
    fixture = "import pytest\n@pytest.fixture\ndef {}(): pass".format
    project.write(launcher=LAUNCHER, as_module=fixture("as_module"), by_name=fixture("by_name"))
    command = [sys.executable, *flags, "launcher.py", which, *ONE, *arguments]
    return Run(command, project.folder, None).finish()


def test_flags_plugins_and_surroundings_are_kept(project):
    project.write(
        conftest="import os; os.environ['PYTEST_ADDOPTS'] = '--meant-for-a-subprocess'",
        test_it="""
            import json, os, pathlib, sys, warnings, pytest

            def surroundings():
                named = [f for f in sys.flags.__match_args__ if f != "hash_randomization"]
                flags = [[getattr(sys.flags, f) for f in named], sys._xoptions]
                flags.append(sys.__stdout__.write_through)
                others = [sys.argv, os.getcwd(), os.environ["PYTEST_ADDOPTS"]]
                return json.dumps([flags, others], sort_keys=True)

            def test_ordinary():
                pathlib.Path("expected").write_text(surroundings())

            def test_same(world, from_script, as_module, by_name):
                assert surroundings() == pathlib.Path("expected").read_text()
                for text in ("set by flag", "set in code"):
                    with pytest.raises(UserWarning):
                        warnings.warn(text)
        """,
    )
    flags = ["-W", "error:set by flag", "-X", "own=1", "-X", "utf8", "-bb", "-B", "-s", "-u"]
    run = launch(project, flags, "portable", "--dist-start-method=spawn")
    assert run.outcomes == {"test_ordinary": "passed", "test_same": "passed"}


def test_a_plugin_that_cannot_be_carried_over_is_refused(project):
    project.write(test_it="def test_it(world): pass")
    run = launch(project, [], "holder", "--dist-start-method=spawn")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "cannot be given the plugin Holder" in run.output


def test_such_a_plugin_is_not_dropped_when_the_host_dies(project):
    project.write(
        test_it="""
            import os, signal, time

            def test_kills_the_host(world):
                os.kill(os.getppid(), signal.SIGKILL)
                time.sleep(1000)

            def test_next(world):
                pass
        """
    )
    run = launch(project, [], "holder")
    assert run.outcomes == {"test_kills_the_host": "failed"}
    assert "cannot be given the plugin Holder" in run.output


class Blank:
    def pytest_runtest_call(self):
        pass


class Reporter:
    def __init__(self):
        self.reports = []

    def pytest_sessionstart(self):
        pass

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)


class ReporterWithFixture(Reporter):
    @pytest.fixture(autouse=True)
    def check(self):
        pass


class Configurer:
    def __init__(self):
        self.setting = 1

    def pytest_configure(self):
        pass

    def pytest_unconfigure(self):
        pass


def test_which_plugins_ranks_need(pytester):
    def addresses(plugin):
        pytester.plugins = [plugin]
        return recipe.addresses(pytester.parseconfig())

    assert addresses(Reporter()) == ([], None)
    assert addresses(Blank()) == ([PluginAddress(__name__, None, "Blank", True)], None)
    for plugin in (ReporterWithFixture(), Configurer()):
        assert type(plugin).__name__ in addresses(plugin)[1]


def test_pytesters_own_plugin_is_not_needed(pytester):
    config = pytester.inline_run().getcall("pytest_sessionstart").session.config
    assert config.invocation_params.plugins
    assert recipe.addresses(config) == ([], None)


def family(*cases):
    return [(f"x{n}", dict(zip("xy", case, strict=False))) for n, case in enumerate(cases)]


@pytest.mark.parametrize(
    ("wanted", "own", "expected"),
    [
        (family("a", "b", "c"), family("b", "c", "a"), [2, 0, 1]),
        (family("a", "a", "b"), family("b", "a", "a"), [1, 2, 0]),
        (family("a", "b"), family("b", "c"), [0, 1]),
        (family("a", "b"), family("b", "a", "c"), [0, 1, 2]),
        (family("a1", "a2", "b1", "b2"), family("b3", "b4", "a3", "a4"), [2, 3, 0, 1]),
        (family("a1", "b2"), family("b1", "a2"), [0, 1]),
    ],
    ids=["shuffled", "twins", "by rank", "more", "shuffled beside drawn", "paired otherwise"],
)
def test_which_case_each_id_gets(wanted, own, expected):
    assert sources_of(wanted, own) == expected


def test_values_are_shown_alike_in_every_process():
    assert show([{0, 8}, object()]) == show([{8, 0}, object()])
    assert show(lambda: 1) != show(lambda: 2)


def test_showing_a_value_leaves_the_pytest_process_without_torch():
    program = (
        f"import sys; from {show.__module__} import show; "
        "print(show([1]), sorted({'torch', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1] []\n"


def test_each_id_gets_the_controllers_values(project):
    project.write(
        test_it="""
            import os, random, pytest

            RANK = int(os.environ.get("RANK", -1))
            # Each process has another order, as with a set.
            VALUES = [(0,), (1,), pytest.param((2,), marks=pytest.mark.filterwarnings("error:two"))]
            VALUES = VALUES[RANK + 1 :] + VALUES[: RANK + 1]

            @pytest.mark.parametrize("own", [(RANK, random.random())])
            @pytest.mark.parametrize("value", VALUES)
            def test_it(world, request, value, own):
                assert request.node.name == f"test_it[value{value[0]}-own0]"
                assert bool(request.node.get_closest_marker("filterwarnings")) == (value == (2,))
                assert own[0] == world.rank

            @pytest.mark.world(1)
            @pytest.mark.parametrize("value", VALUES, ids="abc")
            def test_named(value):
                pass
        """
    )
    chosen = ["test_it[value0-own0]", "test_it[value2-own0]", "test_named[a]"]
    run = project.run(
        "--dist-device=cpu", "--dist-world-size=2", *(f"test_it.py::{name}" for name in chosen)
    )
    assert list(run.outcomes.values()) == ["passed", "passed", "error"]
    assert "here [a] got value=(1,)" in run.cases["test_named[a]"].text


def test_values_that_differ_only_in_slots_or_closures_are_told_apart():
    class Slotted:
        __slots__ = ("size",)

        def __init__(self, size):
            self.size = size

    def scaling(factor):
        return lambda x: factor * x

    for make in (Slotted, scaling):
        assert show(make(1)) == show(make(1)) != show(make(2))


def test_a_lambda_within_a_lambda_is_shown_without_its_address():
    first, second = (eval("lambda: lambda: 1") for _ in range(2))
    assert show(first) == show(second)


def test_an_object_is_shown_as_it_is_stored():
    @dataclasses.dataclass(repr=False)
    class Named:
        name: str

    class Rows(collections.abc.Sequence):
        def __init__(self, *rows):
            self._rows = rows

        def __len__(self):
            return len(self._rows)

        def __getitem__(self, index):
            read.append(index)
            return self._rows[index]

    read = []
    for make in (Named, Rows):
        assert show(make("a")) == show(make("a")) != show(make("b"))
    assert read == []
