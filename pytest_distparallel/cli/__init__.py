"""The `distparallel` command."""
