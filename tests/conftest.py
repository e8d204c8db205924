import pytest
from inner_run import Project
from shell import shield_children


def pytest_configure():
    shield_children()


@pytest.fixture
def project(tmp_path):
    """An empty folder in which to write tests and run pytest on them."""
    return Project(tmp_path)


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))
