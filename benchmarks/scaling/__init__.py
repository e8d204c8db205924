"""Trains the suites' GPT over layouts, sizes and offloading: python -m benchmarks.scaling."""
