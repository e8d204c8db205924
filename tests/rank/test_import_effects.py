"""What a module sets up as a test imports it lasts as long as the module does."""

MODULES = {
    "library": """
        import os, threading, time, warnings, torch
        import part_of_library

        torch.set_default_dtype(torch.float64)
        torch.rand(1)
        os.environ["PATH"] += ":library"
        del os.environ["LOCAL_RANK"]
        threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
        warnings.warn("library is old", stacklevel=2)
    """,
    "part_of_library": "import os; os.environ['LIBRARY'] = 'set'",
    "broken": "import os; os.environ['BROKEN'] = 'set'; raise ImportError",
    "removed": "import os; os.environ['REMOVED'] = 'set'",
    "in_fixture": "import os; os.environ['IN_FIXTURE'] = 'set'",
    "in_thread": "import os; os.environ['IN_THREAD'] = 'set'",
}
TESTS = """
    import os, sys, threading, pytest, torch

    pytestmark = pytest.mark.world(1)
    first = {}

    class TestFixture:
        @pytest.fixture(scope="class", autouse=True)
        @classmethod
        def imports(cls):
            import in_fixture
            os.environ["FIXTURE"] = "set"

        def test_first(self):
            first.update(random=torch.get_rng_state(), path=os.environ["PATH"])

    def test_imports(monkeypatch):
        monkeypatch.setenv("PATH", "the test's")
        os.environ["BEFORE"] = "set"
        with pytest.warns(match="library is old") as warned:
            import library
        assert warned[0].filename == __file__
        os.environ["AFTER"] = os.environ["LIBRARY"] = "the test's"
        with pytest.raises(ImportError):
            import broken
        import removed
        del sys.modules["removed"]
        thread = threading.Thread(target=__import__, args=["in_thread"])
        thread.start()
        thread.join()

    def test_on_the_same_rank_what_the_modules_did_stays():
        assert first
        assert [os.environ[name] for name in ("LIBRARY", "IN_FIXTURE", "IN_THREAD")] == ["set"] * 3
        assert "LOCAL_RANK" not in os.environ
        assert torch.get_default_dtype() == torch.float64

    def test_all_else_is_put_back():
        assert not {"FIXTURE", "BEFORE", "AFTER", "BROKEN", "REMOVED"} & os.environ.keys()
        assert os.environ["PATH"] == first["path"]
        assert torch.equal(torch.get_rng_state(), first["random"])
"""


def test_the_effects_of_an_import_and_no_others_outlast_the_test(project):
    project.write(test_imports=TESTS, **MODULES)
    assert list(project.run("--dist-device=cpu").outcomes.values()) == ["passed"] * 4
