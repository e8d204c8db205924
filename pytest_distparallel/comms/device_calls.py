"""The functions of a device's module, such as `torch.cuda`, as a rank's own code calls them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch


def aimed_at(device: torch.device, name: str) -> Callable[[], Any]:
    """The function as it is now, told the device if it can be.

    Otherwise it asks torch for the current device, which a test may have changed or mocked.
    """
    function = getattr(torch.get_device_module(device), name)
    try:
        inspect.signature(function).bind(device.index)
    except (TypeError, ValueError):
        return function
    return function if device.index is None else functools.partial(function, device.index)
