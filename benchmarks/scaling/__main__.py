"""Trains the suites' GPT over DP x TP x PP layouts and model sizes, with and without offloading."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_distparallel.results.files import FileError, check_writable

_OFFLOADS = {"both": (False, True), "off": (False,), "on": (True,)}


def _numbers(example: str) -> Callable[[str], tuple[int, ...]]:
    def parse(text: str) -> tuple[int, ...]:
        parts = text.lower().split("x")
        if len(parts) != example.count("x") + 1 or not all(map(_is_count, parts)):
            raise argparse.ArgumentTypeError(f"{text!r}: give numbers above 0, as in {example}")
        return tuple(map(int, parts))

    return parse


def _is_count(text: str) -> bool:
    return re.fullmatch(r"\s*0*[1-9][0-9]*\s*", text) is not None


def _count(text: str) -> int:
    if not _is_count(text):
        raise argparse.ArgumentTypeError(f"{text!r}: give a whole number above 0")
    return int(text)


def _gibibytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return math.ceil(float(text) * 2**30)
    raise argparse.ArgumentTypeError(f"{text!r}: give a number of GiB above 0")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.scaling",
        description=__doc__,
        epilog="The plugin's options work too, written as in --dist-world-size=8.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--layouts",
        nargs="+",
        type=_numbers("2x1x2"),
        metavar="DPxTPxPP",
        help="default: every layout that fills the world",
    )
    add(
        "--sizes",
        nargs="+",
        type=_numbers("4x128"),
        metavar="LAYERSxWIDTH",
        help="default: three small models",
    )
    add("--offload", choices=_OFFLOADS, default="both", help="default: both")
    add("--data-parallel", choices=("ddp", "fsdp2"), default="ddp", help="default: ddp")
    add("--context", type=_count, default=32, metavar="N", help="tokens in a row (32)")
    add("--microbatch", type=_count, default=2, metavar="N", help="rows in a microbatch (2)")
    add("--warmup", type=_count, default=2, metavar="N", help="steps before the timing (2)")
    add("--steps", type=_count, default=3, metavar="N", help="timed steps (3)")
    add("--memory-limit", type=_gibibytes, metavar="GIB", help="what each rank may allocate")
    add("--out", type=Path, default=Path("reports/scaling"), help="the folder for the results")
    return parser


def main() -> int:
    parser = _parser()
    options, forwarded = parser.parse_known_args()
    if strangers := [word for word in forwarded if not word.startswith("--dist-")]:
        parser.error(f"unknown argument {strangers[0]}; write the plugin's as --dist-NAME=VALUE")
    if find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib: pip install 'pytest-distparallel[plots]'")
    data, picture, log = (options.out / f"scaling.{kind}" for kind in ("json", "png", "log"))
    try:
        for path in data, picture, log:
            check_writable(path)
    except FileError as error:
        parser.error(str(error))
    options.out.mkdir(parents=True, exist_ok=True)

    # These import torch, which a mistyped option should not wait for.
    from benchmarks.scaling.points import Method
    from benchmarks.scaling.sweep import Sweep
    from pytest_distparallel.suites.hybrid.layout import Layout

    method = Method(
        options.data_parallel,
        options.context,
        options.microbatch,
        options.warmup,
        options.steps,
        options.memory_limit,
    )
    layouts = options.layouts and [Layout(*sizes) for sizes in options.layouts]
    sweep = Sweep(layouts, options.sizes, _OFFLOADS[options.offload], method, data, sys.stdout)
    with log.open("w") as file, contextlib.redirect_stdout(file):
        status = _run_pytest(sweep, forwarded)
    if sweep.environment is not None:
        from benchmarks.scaling.plot import draw

        draw(sweep.results, sweep.environment, picture)
        print(f"wrote {data} and {picture}")
    if sweep.is_complete and any(result.outcome == "ok" for result in sweep.results):
        return 0
    if status != pytest.ExitCode.USAGE_ERROR:
        problem = "no point ran to its end" if sweep.is_complete else "the sweep stopped early"
        print(f"{problem}: see {log}", file=sys.stderr)
    return status or 1


def _run_pytest(sweep: object, forwarded: list[str]) -> int:
    here = Path(__file__).parent
    # Another plugin, or the user's usual -x or -n, would cut the sweep short or disturb its times.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    arguments = [str(here / "measure.py"), "-c", os.devnull, f"--rootdir={here}", "--noconftest"]
    arguments += ["-p", "distparallel", "-p", "no:cacheprovider", "--import-mode=importlib"]
    return pytest.main([*arguments, "--assert=plain", "--tb=short", *forwarded], plugins=[sweep])


if __name__ == "__main__":
    sys.exit(main())
