"""The private names of torch, pytest and Python, their check, and the one registry of patches."""
