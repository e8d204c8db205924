"""The collective suite tells a backend's refusal from its fault, in each backend's own words."""

import pytest
import torch.distributed as dist
from needs import IS_NCCL_REWRITTEN, needs_sim

from pytest_distparallel.results import report
from pytest_distparallel.suites.collectives.sweep import refusal_in

FLOAT8 = "FP8 reduction support begins with sm90 capable devices."


@pytest.mark.parametrize(
    "words",
    [
        "Unconvertible NCCL type ComplexFloat",
        "PreMulSum requires oneCCL>=2022.0",
        "PreMulSum Data type must be half, float, or double",
        "Float8 dtypes are not currenlty supported for XCCL reductions",
    ],
)
def test_a_refusal(words):
    assert refusal_in(RuntimeError(words)) == words


def test_the_reason_is_the_line_that_gives_it():
    error = dist.DistBackendError(
        f"NCCL error in: file.cpp:1, invalid argument\nLast error:\n{FLOAT8}"
    )
    assert refusal_in(error) == FLOAT8


@pytest.mark.parametrize(
    "error",
    [RuntimeError("CUDA error: an illegal memory access was encountered"), KeyError("unsupported")],
)
def test_a_fault(error):
    assert refusal_in(error) is None


@needs_sim
@pytest.mark.parametrize(
    ("size", "others"), [(1, []), (3, ["test_dtypes[rare]", "test_layout[column]"])]
)
def test_a_refusal_that_leaves_the_backend_unusable_costs_only_its_own_test(project, size, others):
    modules = [
        f"pytest_distparallel.suites.collectives.test_{n}" for n in ("dtypes", "point_to_point")
    ]
    options = ("--dist-device=sim", f"--dist-world-size={size}", "--dist-report=r.json")
    assert project.run("--pyargs", *modules, *options).status == 0
    tests = report.load(project.folder / "r.json").tests
    broke = {t.id.partition("::")[2]: t.outcome for t in tests if "backend unusable" in t.message}
    # The rewritten backend refuses the same calls, and goes on working.
    refused = dict.fromkeys(["test_moves[int16]", *others], "unsupported")
    assert broke == ({} if IS_NCCL_REWRITTEN else refused)
    assert refused.items() <= {t.id.partition("::")[2]: t.outcome for t in tests}.items()
