import os

import pytest
from inner_run import Project
from needs import needs_sim
from shell import shield_children


def pytest_configure():
    shield_children()
    # On busy cores OpenMP's threads would spin for longer than the tests' small models compute.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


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
