"""Keeps `python -m pytest_distparallel.conformance` working. The command is in `cli`."""
