"""torch calls `autoload` as its import ends, in every process (entry point `torch.backends`).

It is outside the package, so that a process that asks for nothing imports nothing else.

PYTEST_DONT_REWRITE: a program may import torch before it starts pytest.
"""

import os

# "cuda" or "xpu". It is how every child of a run gets the simulated device.
SIMULATED_TYPE = "DISTPARALLEL_SIM"
# The path of the socket to which a process that makes a process group reports.
WATCHER = "DISTPARALLEL_WATCHER"


def autoload() -> None:
    if device_type := os.environ.get(SIMULATED_TYPE):
        from pytest_distparallel.sim.loading import load_in_child

        load_in_child(device_type)
    if address := os.environ.get(WATCHER):
        from pytest_distparallel.watch.trigger import arm

        arm(address)
