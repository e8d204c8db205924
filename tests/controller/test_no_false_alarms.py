"""A correct test passes, however slow or uneven its ranks."""

import torch
from inner_run import each_costly_start_method


@each_costly_start_method
def test_slow_tests_are_not_deadlocks(project, method):
    project.copy("slow_but_right")
    options = ["--dist-device=cpu", "--dist-world-size=2", f"--dist-start-method={method}"]
    run = project.run(*options, "--dist-stall=0.05")
    outcomes = run.outcomes
    with_set_timeout = "skipped" if torch.__version__ < "2.9" else "passed"
    assert outcomes.pop("test_group_with_a_timeout") == with_set_timeout
    assert list(outcomes.values()) == ["passed"] * 15
