"""Backends that take the GPU's place, for tests and benchmarks of what lies around the kernels."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from lit_prefetch.images import _datasets
from lit_prefetch.images._augmentations import KINDS
from lit_prefetch.images._backends import gpu
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.pillow import finish_rows
from lit_prefetch.images._deferred import files


@contextmanager
def using(backend):
    """Inside, `decode="gpu"` runs on this backend, on any device and with no self-check."""
    answers = {"may_have_backend": lambda _: True, "gpu_backend": lambda _: backend, "gpu_steps": lambda _: KINDS}
    with (
        patch.multiple(_datasets, **answers),
        patch.multiple(gpu, **answers),
        patch.object(files, "gpu_backend", lambda _: backend),
    ):
        yield backend


@contextmanager
def on_the_cpu(path):
    with patch.dict(os.environ, LIT_PREFETCH_KERNEL=path):
        cpu_backend.cache_clear()
        try:
            yield
        finally:
            cpu_backend.cache_clear()


class WithoutKernels:
    """Makes each view on the CPU, which is a thousand times as fast as Triton's interpreter.

    It flags every fifth file, and leaves noise in its place.
    """

    def decode(self, groups, outputs, out):
        from lit_prefetch.images._backends.triton.backend import Result

        places = [(group, number) for group in groups for number in range(len(group.headers))]
        assert set(outputs.files) == set(range(len(places)))
        out.random_(256, generator=torch.Generator())
        left = dict.fromkeys(range(4, len(places), 5), "flagged")
        for view, file, first, is_planar in zip(*outputs, strict=True):
            if file not in left:
                group, number = places[file]
                (pixels,) = files.cut_on_cpu(group.content(number), group.headers[number], view[None])
                pixels = np.ravel(pixels.transpose(2, 0, 1) if is_planar else pixels)
                out.numpy()[3 * first :][: pixels.size] = pixels
        return Result(left, scratch_bytes=0)

    def finish(self, program, views, values, out):
        finish_rows(program.rows(), views.numpy(), values.numpy(), out.numpy())
        return 0
