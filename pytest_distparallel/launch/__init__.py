"""Starts, reaps and kills ranks: the host, its templates, and when a fork is safe."""
