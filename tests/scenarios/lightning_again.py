"""The pytest process is rank 0, and Lightning runs its command again for rank 1."""

import os
import time

import test_script as script
from lightning.fabric import Fabric


def test_fabric():
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    getattr(script, os.environ["NAME"])(fabric.global_rank)


def test_pytest_is_alive():
    """Every 5 s, Lightning looks whether a child has failed, and then kills its own process."""
    if os.environ["NAME"] == "deadlock":
        time.sleep(5.5)
    assert os.getpid()
