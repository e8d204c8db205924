"""Bugs from public trackers, retold in scenarios/reports, fail with their causes."""

import re
from pathlib import Path

import pytest
from inner_run import Project
from needs import needs_sim

pytestmark = needs_sim

REPORTS = Path(__file__).parents[1] / "scenarios/reports"
CAUSES = {
    "activation_outlives_node": "[early-free]",
    "counts_read_early": "[host-race]",
    "folder_on_first_node": "node 1",
    "loader_thread_pins_on_zero": "[other-device]",
    "pinned_ids_rewritten": "[host-race]",
    "rescaled_during_all_reduce": "[changed-in-flight]",
    "stashed_table_freed": "[early-free]",
    "temp_folder_removed_early": "barrier",
    "waits_for_default_stream": "[stream-race]",
    "weights_used_before_upload": "[stream-race]",
}
NEEDS_A_SCHEDULE = "temp_folder_removed_early"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("reports"))
    for file in REPORTS.glob("*.py"):
        source = re.sub(r"def test_(faulty|fixed)", rf"def test_{file.stem}_\1", file.read_text())
        project.write(**{f"test_{file.stem}": source})
    options = "--dist-device=sim:cuda", "--dist-world-size=2", "--tb=line"
    plain = project.run(*options, "-k", f"not {NEEDS_A_SCHEDULE}")
    return plain.cases | project.run(*options, "-k", NEEDS_A_SCHEDULE, "--dist-vary=2").cases


@pytest.mark.parametrize("report", sorted(file.stem for file in REPORTS.glob("*.py")))
def test_the_fault_fails_with_its_cause_and_the_fix_passes(cases, report):
    faulty, fixed = cases[f"test_{report}_faulty"], cases[f"test_{report}_fixed"]
    assert (faulty.outcome, fixed.outcome) == ("failed", "passed")
    assert CAUSES[report] in faulty.text
