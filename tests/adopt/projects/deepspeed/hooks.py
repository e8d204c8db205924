"""The stand-in's conftest.py: as in DeepSpeed, hooks launch a class by calling an instance."""

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "world_size(sizes): the test's own world size")


@pytest.fixture(scope="class")
def class_tmpdir(tmp_path_factory):
    return tmp_path_factory.mktemp("class")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    if hasattr(item.cls, "is_dist_test"):
        item.cls()(item._request)
        item.runtest = tuple


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    if hasattr(fixturedef.func, "is_dist_fixture"):
        fixturedef.func()(request)
