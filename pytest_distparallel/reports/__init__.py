"""What a run leaves behind: the JSON report, the matrix and the summary."""
