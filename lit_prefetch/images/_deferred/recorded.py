"""A field whose rows a worker has recorded: its views are cut, and then its steps, tables and rectangles are run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lit_prefetch._prefetch.copying import to_device
from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._backends import gpu
from lit_prefetch.images._backends.pillow import finish_rows
from lit_prefetch.images._backends.step_check import INTEGERS
from lit_prefetch.images._backends.triton.inputs import Outputs
from lit_prefetch.images._backends.triton.jobs import Program
from lit_prefetch.images._deferred.files import BatchOfFiles, as_images
from lit_prefetch.images._plan import Pixels, ViewRows


class RecordedField(NamedTuple):
    length: int
    size: Size
    # Whether it is contiguous. If not, it is channels last.
    is_planar: bool
    dtype: torch.dtype
    files: NDArray[np.int64]
    views: ViewRows
    # Where each view begins among the field's pixels. Those that the worker has cut come before all views.
    first_pixels: NDArray[np.int64]
    pixel_count: int
    ready_pixels: torch.Tensor
    # The bytes of the tables and the rectangles.
    values: torch.Tensor
    program: Program

    def outputs(self, first_pixel: int) -> Outputs:
        return Outputs(self.views, self.files, first_pixel + self.first_pixels, np.zeros(len(self.files), np.bool_))

    def _empty(self, device: torch.device) -> torch.Tensor:
        memory = torch.empty(self.length * 3 * self.size[0] * self.size[1], dtype=self.dtype, device=device)
        return as_images(memory, self.length, self.size, self.is_planar)

    def tensor(self, memory: torch.Tensor, redone: dict[int, Pixels], batch: BatchOfFiles) -> torch.Tensor:
        device = memory.device
        ready = [(int(self.first_pixels[view]), torch.from_numpy(pixels.ravel())) for view, pixels in redone.items()]
        if len(self.ready_pixels):
            ready.append((0, self.ready_pixels))
        for first_pixel, pixels in ready:
            memory[3 * first_pixel :][: len(pixels)].copy_(to_device(pixels, device))
        integers = INTEGERS[self.dtype.itemsize]
        values = self.values.view(integers)
        backend = gpu.gpu_backend(device)
        # Persistent workers may have been started for another device.
        kinds = backend if isinstance(backend, str) else gpu.gpu_steps(backend)
        if isinstance(backend, str) or isinstance(kinds, str) or not self.program.kinds <= kinds:
            images = self._empty(torch.device("cpu"))
            finish_rows(self.program.rows(), memory.cpu().numpy(), values.numpy(), images.view(integers).numpy())
            return to_device(images, device)
        images = self._empty(device)
        scratch_bytes = backend.finish(self.program, memory, to_device(values, device), images.view(integers))
        batch.scratch_bytes = max(batch.scratch_bytes, len(memory) + scratch_bytes)
        return images

    def with_memory(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> "RecordedField":
        return self._replace(ready_pixels=copy(self.ready_pixels), values=copy(self.values))
