"""Values that several of these test files use."""

from pathlib import Path

from pytest_distparallel.outcomes import Environment
from pytest_distparallel.results.report import Outcome, Report, Result, save

ROOT = Path(__file__).parents[1]
DATA = Path(__file__).parent / "data"
CPU = Environment("cpu", "CPU", "gloo", 4, "fork", "2.13.0+cpu")
MARKUP = '</script><img src=x onerror="document.title=1"> | *b* `c` [d](e) $data \\ "q" \x00\ud800'


def result(test_id, outcome, message="", **fields):
    return Result(test_id, Outcome(outcome), world_size=4, message=message, **fields)


def write_report(path, results, **fields):
    save(Report(CPU, tuple(results), **fields), path)
    return str(path)
