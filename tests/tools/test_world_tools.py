"""assert_same, record, subworld and dist_tmp_path_factory, on real ranks."""

from pathlib import Path

import pytest
from needs import needs_sim

from pytest_distparallel import WrongResult
from pytest_distparallel.tools.sameness import Summary, differences
from pytest_distparallel.tools.subgroups import every_kind_of_rows, partition


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=needs_sim)])
def test_every_tool_works_and_keeps_the_ranks(project, device):
    project.copy("tools")
    options = "--dist-world-size=5", "--dist-checks=all", "-v"
    run = project.run(f"--dist-device={device}", *options)
    assert list(run.outcomes.values()) == ["passed"] * 62
    assert "how many groups" not in run.output


@pytest.mark.world(2)
def test_a_difference_shows_no_frame_but_the_callers(world):
    with pytest.raises(WrongResult) as caught:
        world.assert_same(world.rank)
    assert [entry.path for entry in caught.traceback.filter(caught)] == [Path(__file__)]


def test_an_ordinary_test_gets_folders_too(dist_tmp_path_factory):
    first, second = (dist_tmp_path_factory.mktemp("name") for _ in range(2))
    assert first.is_dir()
    assert first != second


def test_the_outermost_difference_is_named_first():
    ours = {"value.a[0]": Summary("1"), "value.a": Summary("a list"), "value.b": Summary("1")}
    theirs = {"value.a": Summary("None"), "value.b": Summary("2")}
    assert differences({0: ours, 1: ours}) == {}
    assert differences({0: ours, 1: theirs}) == {"value.a": [0, 1], "value.b": [0, 1]}


@pytest.mark.parametrize("size", [1, 2, 6, 7, 12])
def test_each_kind_of_rows_holds_every_rank_once(size):
    for length, step in every_kind_of_rows(size):
        rows = partition((length, step), size)
        assert sorted(rank for row in rows for rank in row) == list(range(size))
        assert rows[0] == list(range(0, length * step, step))
