"""Running the unsharded model, which the judging rank does alone."""
