"""A buffer on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import wgpu

from ..device import Memory
from . import native
from .driver import explained, guarded


class GpuMemory(Memory):
    def __init__(self, device: Any, reader: native.Reader, nbytes: int) -> None:
        self._device, self._reader, self.nbytes = device, reader, nbytes
        try:
            self.buffer = device.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            what = f"the GPU cannot allocate {nbytes:,} more bytes (use a smaller batch, or set memory_limit)"
            raise explained(error, what) from None

    @guarded
    def read(self, offset: int, nbytes: int) -> np.ndarray:
        return self._reader([(self.buffer, offset, nbytes)])

    @guarded
    def write(self, offset: int, data: np.ndarray) -> None:
        native.write(self._device, self.buffer, offset, data)
