"""Bad options and markers get one line that names the cause and the remedy."""

import pytest

# pytester unloads what a run in this process imports, and torch cannot be imported twice.
import torch  # noqa: F401

from pytest_distparallel.options import Options
from pytest_distparallel.world import World


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        *((f"--dist-world-size={n}", "from 1 to 256") for n in (0, -1, "four", 10000, "", 2.5)),
        *((f"--dist-timeout={n}", "seconds above 0") for n in (0, "soon", "nan", "inf")),
        *((f"--dist-nodes={n}", "not a number of nodes") for n in (0, -1, "two", 257, "", 1.5)),
        ("--dist-stall=-1", "or off"),
        ("--dist-checks=most", "default, all or off"),
        *((f"--dist-vary={n}", "from 1 to 1000, or off") for n in (0, -1, "many", 1001)),
        *((f"--dist-seed={n}", "a whole number") for n in (-1, 1.5, "")),
        *((f"--dist-memory={n}", "such as 64MiB") for n in (0, "", "-1GB", "1G", "inf", "9" * 30)),
        ("--dist-trace=", "give a folder"),
        ("--dist-start-method=clone", "fork, forkserver, spawn or auto"),
    ],
)
def test_bad_value(pytester, option, remedy):
    with pytest.raises(pytest.UsageError) as caught:
        Options.read(pytester.parseconfig(option))
    assert str(caught.value).startswith(f"{option}: ")
    assert remedy in str(caught.value)


@pytest.mark.parametrize(
    ("text", "size"),
    [("64MiB", 64 << 20), ("1.5 gib", 3 << 29), ("16GB", 16 * 10**9), ("512", 512), ("2B", 2)],
)
def test_sizes(pytester, text, size):
    assert Options.read(pytester.parseconfig(f"--dist-memory={text}")).memory == size


def test_the_command_line_wins_over_the_ini_file(pytester):
    pytester.makeini(
        """
        [pytest]
        dist_world_size =   2
        dist_device = CPU
        dist_stall = off
        dist_strict = true
        dist_import = first
            second
        dist_report = out/report.json
        """
    )
    options = Options.read(pytester.parseconfig("--dist-world-size=3", "--dist-timeout=7"))
    assert options == Options(
        world_size=3,
        device="cpu",
        timeout=7,
        stall=None,
        strict=True,
        imports=("first", "second"),
        report=str(pytester.path / "out/report.json"),
    )


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="[tool.pytest] came with pytest 9")
def test_native_toml_numbers(pytester):
    pytester.makepyprojecttoml("[tool.pytest]\ndist_world_size = 2\ndist_timeout = 1.5")
    assert Options.read(pytester.parseconfig()) == Options(world_size=2, timeout=1.5)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--dist-world-size=0"], "--dist-world-size=0: not a world size"),
        (["-o", "dist_world_size=four"], "ini key dist_world_size=four: not a world size"),
        (["--dist-world-size=3", "--dist-nodes=2"], "--dist-nodes=2 does not divide"),
        (["--dist-world-size=2", "-o", "dist_nodes=4"], "a multiple of 4"),
        (["-o", "dist_all=maybe"], "ini key dist_all: invalid truth value"),
        (["--dist-device=abacus"], "has no such device here; use cpu"),
        (["--dist-backend=pigeon"], "has no pigeon backend here; use gloo"),
        (["--dist-import=absent"], "--dist-import=absent: ModuleNotFoundError"),
        (["-p", "no_torch"], "need torch, which cannot be imported"),
    ],
)
def test_usage_error_before_any_rank_starts(project, arguments, error):
    project.write(
        test_it="def test_it(world): open('ran', 'w').close()",
        no_torch="import sys; sys.modules['torch'] = None",
    )
    run = project.run(*arguments, new_interpreter="no_torch" in arguments)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    (line,) = [line for line in run.output.splitlines() if line.startswith("ERROR: ")]
    assert error in line
    assert "Traceback" not in run.output
    assert not (project.folder / "ran").exists()


def test_bad_markers_and_strict_skips_are_errors_of_their_own_tests(project):
    cases = {
        "0": "got 0 for a size",
        "'2'": "got '2' for a size",
        "[2, 4]": "got [2, 4] for a size",
        "2, 2": "repeats a size",
        "size=2": "takes no size=",
        "1, min_size=2": "asks for size 1 and for min_size=2",
        "isolate='yes'": "give True or False",
        "timeout=0": "seconds above 0",
        "may_die=1": "give a list of ranks",
        "may_die=[-1]": "give a list of ranks",
        "2": "needs 2 ranks, and --dist-world-size is 1: --dist-strict forbids the skip",
    }
    tests = [f"@pytest.mark.world({a})\ndef test_{i}(): pass\n" for i, a in enumerate(cases)]
    project.write(
        test_markers="import pytest\n" + "".join(tests),
        test_others="""
            import pytest, unittest

            @pytest.mark.world(1, 2)
            class TestCase(unittest.TestCase):
                def test_unexpandable(self): pass

            def test_late_request(request):
                request.getfixturevalue("world")

            def test_good(world): pass
        """,
    )
    run = project.run("--dist-world-size=1", "--dist-strict", "--dist-device=cpu")
    for index, expected in enumerate(cases.values()):
        case = run.cases[f"test_{index}"]
        assert case.outcome == "error"
        (line,) = case.text.strip().splitlines()
        assert expected in line
    assert "give one size" in run.cases["test_unexpandable"].text
    assert "name it as an argument" in run.cases["test_late_request"].text
    assert (run.outcomes["test_good"], run.status) == ("passed", 1)


@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        ({"dp": 3, "tp": 2}, "needs 6 ranks but the world size is 4"),
        ({"dp": 3, "tp": -1}, "needs a multiple of 3 ranks"),
        ({"dp": -1, "tp": -1}, "-1 for one dimension at most"),
        ({"tp": 0}, "positive integer"),
        ({}, "has no dimension"),
    ],
)
def test_bad_mesh(sizes, error):
    with pytest.raises(ValueError, match=error):
        World(0, 4, 0, None, "gloo").mesh(**sizes)
