"""Whether two tensors share memory."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_distparallel.compat.originals import ctypes, zlib
from pytest_distparallel.compat.torch_originals import torch


@dataclass(frozen=True)
class Region:
    """The bytes of a storage that a tensor covers."""

    start: int
    # The length of each unbroken run, and the count and the step of each repetition, widest first.
    run: int
    repeats: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region:
        run = width = tensor.dtype.itemsize
        repeats: list[tuple[int, int]] = []
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride * width == run and not repeats:
                run *= size
            elif size > 1 and stride:
                repeats.append((size, stride * width))
        return cls(int(tensor.storage_offset()) * width, run, tuple(reversed(repeats)))

    @property
    def end(self) -> int:
        return self.start + self.run + sum((count - 1) * step for count, step in self.repeats)

    def overlaps(self, other: Region) -> bool:
        if self.end <= other.start or other.end <= self.start:
            return False
        if not self.repeats:
            return not other.repeats or other.overlaps(self)
        (count, step), *inner = self.repeats
        span = self.end - self.start - (count - 1) * step
        first = max(0, (other.start - self.start - span) // step + 1)
        last = min(count, (other.end - self.start - 1) // step + 1)
        parts = (Region(self.start + i * step, self.run, tuple(inner)) for i in range(first, last))
        return any(part.overlaps(other) for part in parts)

    def contains(self, other: Region) -> bool:
        return not self.repeats and self.start <= other.start and other.end <= self.end

    def without(self, part: Region) -> list[Region]:
        """`part` is all of it, or one run within its one run."""
        if part == self:
            return []
        if part.repeats or not self.contains(part):
            return [self]
        ends = (self.start, part.start), (part.end, self.end)
        return [Region(start, end - start) for start, end in ends if end > start]

    def checksum(self, storage: torch.UntypedStorage) -> int | None:
        """None unless it is one run of the host's memory."""
        if self.repeats or storage.device.type != "cpu":
            return None
        if self.end > storage.nbytes():
            return -1  # It has been freed.
        memory = (ctypes.c_char * self.run).from_address(storage.data_ptr() + self.start)
        return zlib.crc32(memory)
