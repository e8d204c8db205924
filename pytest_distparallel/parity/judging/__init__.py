"""Comparing what the ranks hold with a baseline, and saying what is wrong."""
