"""The manual's example runs, and its table lists every planted bug."""

import re
from pathlib import Path

import pytest
from parity_models import make_mlp, make_rows, squares
from planted_bugs import BUGS

PAGE = Path(__file__).parents[2] / "docs" / "parity.md"


@pytest.mark.world(4)
def test_the_first_example_is_a_check_in_ten_lines(world):
    example = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    scope = {"make_model": make_mlp, "make_batch": make_rows, "loss_fn": squares}
    exec(example, scope)
    scope["test_tensor_parallel"](world)
    assert len([line for line in example.splitlines() if line]) <= 10


def test_the_table_has_a_row_for_each_bug():
    section = PAGE.read_text().partition("## Bugs caught")[2].partition("\n## ")[0]
    assert f"All {len(BUGS)} are caught" in section
    assert section.count("\n| ") - 2 == len(BUGS)
