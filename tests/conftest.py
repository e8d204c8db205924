import os

import pytest
from inner_run import Project
from needs import needs_sim
from shell import shield_children

from pytest_distparallel.sim.building import built


def pytest_configure():
    shield_children()
    # On busy cores OpenMP's threads would spin for longer than the tests' small models compute.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_runtest_setup(item):
    # Or the build would count against the time that is allowed to whichever run needs it first.
    if needs_sim.mark in item.iter_markers():
        built(announce=print)


@pytest.fixture(autouse=True)
def same_seed(request):
    """In this folder's own distributed tests, each rank builds the same models for itself."""
    if request.node.get_closest_marker("world"):
        from pytest_distparallel.rank import seeds

        seeds.seed(0)


@pytest.fixture
def project(tmp_path):
    """An empty folder in which to write tests and run pytest on them."""
    return Project(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("sim", marks=needs_sim)])
def two_ranks(request):
    """The options for a world of two, on each device that needs no hardware."""
    return f"--dist-device={request.param}", "--dist-world-size=2"


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))
