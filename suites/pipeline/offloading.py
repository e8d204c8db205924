"""CPU offloading: what backward needs waits in host memory, not on the device."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu

Packed = tuple[torch.device, Tensor]


class Offload(save_on_cpu):
    """torch's `save_on_cpu`, counting the tensors that leave and come back.

    torch leaves a tensor that is already on the CPU where it is. This copies it, so that backward
    depends on the offloaded tensors on every device.
    """

    def __init__(self, device: torch.device, *, pinned: bool = False) -> None:
        super().__init__(pin_memory=pinned, device_type=device.type)
        self.stored = self.restored = 0
        self._to_host, self._to_device = self.pack_hook, self.unpack_hook
        self.pack_hook, self.unpack_hook = self.store, self.restore

    def store(self, tensor: Tensor) -> Packed:
        self.stored += 1
        return self._to_host(tensor.clone() if tensor.is_cpu else tensor)

    def restore(self, packed: Packed) -> Tensor:
        self.restored += 1
        return self._to_device(packed)
