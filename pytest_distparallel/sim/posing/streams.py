"""The bases of the device's `Stream` and `Event`, over torch's own for any device."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch

from pytest_distparallel.compat.patches import Patch, Where
from pytest_distparallel.sim.extension import extension
from pytest_distparallel.sim.refusals import refuse, refusing

_CLASSES = Patch(
    Where.POSING, "The device's `Stream` and `Event`", "They derive from dummies in a CPU build"
)


def supply(device_type: str) -> None:
    class StreamBase(torch.Stream):
        priority = 0

        def __new__(cls, priority: int = 0, **fields: Any) -> Any:
            if "stream_ptr" in fields:
                refuse("a stream that was made outside torch")
            stream = super().__new__(cls, **(fields or {"device": device_type}))
            stream.priority = min(max(priority, cls.priority_range()[1]), 0)
            return stream

        @staticmethod
        def priority_range() -> tuple[int, int]:
            return 0, -3

        cuda_stream = sycl_queue = property(lambda self: self.stream_id)

    class EventBase(torch.Event):
        def __new__(cls, enable_timing: bool = False, **_hints: bool) -> Any:
            return super().__new__(cls, device_type, enable_timing=enable_timing)

        def elapsed_time(self, other: torch.Event) -> float:
            return float(extension().elapsed_time(self, other))

        cuda_event = sycl_event = property(lambda self: self.event_id)
        ipc_handle = from_ipc_handle = refusing("sharing an event between processes")

    module = getattr(torch, device_type)
    _CLASSES.set(torch._C, f"_{device_type.title()}StreamBase", StreamBase)
    _CLASSES.set(torch._C, f"_{device_type.title()}EventBase", EventBase)
    streams = importlib.reload(module.streams)
    for name in vars(streams).keys() & {"Stream", "ExternalStream", "Event"}:
        _CLASSES.set(module, name, getattr(streams, name))
    # Another plugin may have imported Dynamo, which keeps the classes that it found.
    if interfaces := sys.modules.get("torch._dynamo.device_interface"):
        for name in ("Stream", "Event"):
            interface = getattr(interfaces, f"{device_type.title()}Interface")
            _CLASSES.set(interface, name, getattr(streams, name))
