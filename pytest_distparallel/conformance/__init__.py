"""Known failures, the JSON report, and the `distparallel` command that reads reports."""
