"""Whatever collection leaves that a process owns, or any look at the rank, rules out a fork."""

import json
import shutil
import subprocess
import sys

import pytest
from inner_run import TWO_TEMPLATES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere `auto` never forks")
CPU = "--dist-device=cpu"

# The source of one of the suite's modules, and words of the reason that it gives.
OWNED = {
    "file = open('data', 'w')": "data open",
    "file = open(__file__)": "module.py open",
    "file = tempfile.TemporaryFile()": "a temporary file",
    "base = sqlite3.connect('base'); base.execute('create table cases (x)')": "base open",
    "os.pipe()": "a pipe",
    "pair = socket.socketpair()": "a socket",
    "poll = select.epoll()": "eventpoll",
    "memory = mmap.mmap(-1, 16)": "shared memory",
    "lock = multiprocessing.get_context('fork').Lock()": "shared memory",
    "child = subprocess.Popen(['sleep', '0'])": "started a process",
    "threading.Timer(9, int).start()": "started a thread",
    "atexit.register(print)": "module.py:2 registers an exit handler",
    "folder = tempfile.TemporaryDirectory()": "module.py:2 registers an exit handler",
    "kept = type('Writer', (), {'__del__': lambda _: 0})()": "made a Writer",
}
BY_RANK = {
    "os.getenv('RANK')": "module.py:2 reads RANK",
    "'MASTER_PORT' in os.environ": "reads MASTER_PORT",
    "os.environb.get(b'WORLD_SIZE')": "reads WORLD_SIZE",
    "torch.distributed.get_node_local_rank(0)": "module.py:2 reads LOCAL_RANK",
    "os.environ.copy().get('RANK')": "copies the environment",
    "ctypes.CDLL(None).getenv(b'RANK')": "copies the environment",
    "library('os.getenv(\"RANK\")')": "library.py:2 reads RANK",
    "library('dict(os.environ).get(\"RANK\")')": "library.py:2 copies",
    "library('{k.lower(): v for k, v in os.environ.items()}')": "library.py:2 copies",
    "library('[k for k in os.environ if k.startswith(\"LOCAL_\")]')": "library.py:2 copies",
    "kept = library('kept = [k for k in os.environ if not k.startswith(\"_\")]')": "copies",
}
HARMLESS = [
    "open('data', 'w').close(); subprocess.run('true')",
    "file = open(os.devnull, 'r+'); copy = os.dup(2)",
    "memory = mmap.mmap(-1, 16, access=mmap.ACCESS_COPY)",
    "list(tqdm.trange(1))",
    "atexit.unregister(atexit.register(print)); tempfile.TemporaryDirectory().cleanup()",
    "torch.library.define('harmless::operator', '() -> ()')",
    "os.getenv('HOME')",
    "library('[k for k in dict(os.environ) if k.startswith(\"OWN_\")]')",
    "library('[v for k, v in os.environ.items() if k.startswith(\"OWN_\")]')",
    "library('import atexit; atexit.register(print)')",
]
TRIALS = """
    import json, os, pathlib, runpy, sys
    from pytest_distparallel.launch.collection_watch import CollectionWatch
    from pytest_distparallel.launch.fork_safety import find_hazards

    MODULES = "atexit, ctypes, mmap, multiprocessing, os, select, socket, sqlite3, subprocess"
    MODULES += ", tempfile, threading, torch, tqdm"
    exec(f"import {MODULES}")

    def load(file, source):
        pathlib.Path(file).write_text(f"import {MODULES}\\n{source}")
        return runpy.run_path(os.path.abspath(file), {"library": library})

    def library(source):
        return load("site-packages/library.py", source)

    def test_each_in_a_process_of_its_own(pytestconfig):
        os.mkdir("site-packages")
        sys.path.append(os.path.abspath("site-packages"))
        for source in json.loads(pathlib.Path("sources").read_text()):
            if os.fork() == 0:
                watch = CollectionWatch()
                kept = load("module.py", source)
                watch.stop()
                found = find_hazards(pytestconfig, watch)
                with open("found", "a") as lines:
                    print(json.dumps([source, [found.owned, found.by_rank]]), file=lines)
                os._exit(0)
            os.wait()
"""


@pytest.fixture(scope="module")
def found(module_project):
    (module_project.folder / "sources").write_text(json.dumps([*OWNED, *BY_RANK, *HARMLESS]))
    module_project.write(test_trials=TRIALS)
    assert module_project.run(env={"MASTER_ADDR": "localhost"}).status == 0
    return dict(map(json.loads, (module_project.folder / "found").read_text().splitlines()))


@pytest.mark.parametrize("source", OWNED)
def test_what_a_process_owns(found, source):
    assert OWNED[source] in found[source][0]


@pytest.mark.parametrize("source", BY_RANK)
def test_a_look_at_the_rank(found, source):
    assert found[source][0] is None and BY_RANK[source] in found[source][1]


@pytest.mark.parametrize("source", HARMLESS)
def test_what_is_harmless(found, source):
    assert found[source] == [None, None]


@pytest.mark.slow
def test_the_usual_libraries_and_plugins_allow_the_quick_start(project):
    project.write(
        test_it="""
            import numpy, torch, torch.distributed.checkpoint, fsspec
            from transformers import LlamaForCausalLM

            def test_it(world):
                pass
        """
    )
    run = project.run(
        *(CPU, "--dist-world-size=2", "--log-file=run.log", "--debug=debug.log"),
        *("--cov=.", "--cov-context=test"),
        env=TWO_TEMPLATES | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": None},
        new_interpreter=True,
    )
    assert run.outcomes == {"test_it": "passed"}
    assert "start method fork," in run.output and "one hash order" not in run.output


def test_a_socket_from_pytest_configure_is_each_ranks_own(project):
    project.write(
        conftest="import socket\ndef pytest_configure(config): config.pair = socket.socketpair()",
        test_it="""
            def test_ordinary(pytestconfig):
                pytestconfig.pair[0].send(b"theirs")

            def test_it(world, pytestconfig):
                pytestconfig.pair[0].send(b"own")
                assert pytestconfig.pair[1].recv(99) == b"own"
        """,
    )
    run = project.run(CPU, "--dist-world-size=1")
    assert run.status == 0
    assert "spawned because collection left a socket open" in run.output


@pytest.mark.parametrize(
    "order",
    [{"PYTEST_ADDOPTS": "-p reader"}, {"PYTEST_PLUGINS": "reader"}],
    ids=["before ours", "after ours"],
)
def test_a_plugin_that_reads_rank_as_it_loads(project, order):
    project.write(
        reader="import os\nRANK = os.environ.get('RANK')",
        test_it="import reader\ndef test_it(world): assert reader.RANK == '0'",
    )
    run = project.run(CPU, "--dist-world-size=1", env=order)
    assert run.status == 0
    assert "fork servers because reader.py:2 reads RANK" in run.output


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("folder", ["build", "site-packages"])
def test_native_code_that_reads_rank_as_it_loads(project, folder):
    (project.folder / folder).mkdir()
    source = '#include <cstdlib>\nextern "C" { const char* rank = getenv("RANK"); }'
    compiler = ["c++", "-shared", "-fPIC", "-o", f"{folder}/own.so", "-x", "c++", "-"]
    subprocess.run(compiler, input=source, text=True, cwd=project.folder, check=True)
    project.write(
        test_it=f"""
            import ctypes
            RANK = ctypes.c_char_p.in_dll(ctypes.CDLL("{folder}/own.so"), "rank").value

            def test_it(world):
                assert RANK == b"0"
        """
    )
    run = project.run(CPU, "--dist-world-size=1")
    assert run.status == 0
    assert "fork servers because own.so may read RANK" in run.output
