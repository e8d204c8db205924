"""A failure on reused ranks tells of the reuse."""


def test_a_failure_names_the_tests_before_it(project, two_ranks):
    project.write(
        test_it="""
            import pytest

            seen = []

            @pytest.mark.parametrize("n", range(5))
            def test_leaves(world, n):
                seen.append(n)

            def test_finds(world):
                assert not seen

            def test_on_new_ranks(world):
                assert seen
        """
    )
    cases = project.run(*two_ranks).cases
    assert cases["test_finds"].text.splitlines()[-2:] == [
        "These ranks first ran 2 tests that -v lists, then "
        "test_leaves[2], test_leaves[3], test_leaves[4].",
        "--dist-isolate rules out what those left behind.",
    ]
    assert "--dist-isolate" not in cases["test_on_new_ranks"].text
    assert project.run(*two_ranks, "--dist-isolate").outcomes["test_finds"] == "passed"
