"""Runs tests that were written for other harnesses and launchers on our ranks.

Each harness runs a test's set-up in the pytest process, and launches workers for its body. An
adapter replaces only the launch, so everything else still runs where it did, and once. Start at
plugin.py for --dist-adopt, and at torchrun_suites.py for --dist-all.
"""
