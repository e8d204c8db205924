"""A rank finds the suite's modules without looking again at those that its template has sorted."""

import sys
from types import ModuleType

from pytest_distparallel.rank import user_code
from pytest_distparallel.rank.user_code import SuiteModules


def test_modules_are_found_however_they_have_come_and_gone(monkeypatch, tmp_path):
    def load(name):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        module.__file__ = str(tmp_path / f"{name}.py")
        return module

    def found():
        assert modules.find() == SuiteModules().find()
        return [each for each in modules.find() if each.__file__.startswith(str(tmp_path))]

    modules, first = SuiteModules(), load("first")
    assert found() == [first]
    second, third = load("second"), load("third")
    assert found() == [first, second, third]
    monkeypatch.delitem(sys.modules, "second")
    fourth = load("fourth")
    assert found() == [first, third, fourth]
    # As a reload moves it.
    fifth = load("fifth")
    sys.modules["fourth"] = sys.modules.pop("fourth")
    assert found() == [first, third, fifth, fourth]

    sixth, looked_at = load("sixth"), []
    monkeypatch.setattr(user_code, "file_of", looked_at.append)
    modules.catch_up()
    assert looked_at == [sixth]
