"""torch calls `autoload` as its import ends, in every process (entry point `torch.backends`).

It is outside the package, so that a process that asks for nothing imports nothing else.

PYTEST_DONT_REWRITE: a program may import torch before it starts pytest.
"""

import os

# "cuda" or "xpu". It is how every child of a run gets the simulated device.
SIMULATED_TYPE = "DISTPARALLEL_SIM"


def autoload() -> None:
    if device_type := os.environ.get(SIMULATED_TYPE):
        from pytest_distparallel.sim.loading import load_in_child

        load_in_child(device_type)
