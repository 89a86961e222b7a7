"""A batch's plans as the GPU takes them: the files end to end, and arrays in place of objects."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from lit_prefetch._adapters.torch_internals import bytes_for_collate
from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.triton.jpeg_header import UNUSUAL, JpegHeader, read_header
from lit_prefetch.images._plan import ViewRows
from lit_prefetch.images.view import turned


class Jpeg(NamedTuple):
    """A file that the GPU can take, and that is sure to decode without an error."""

    content: bytes
    header: JpegHeader
    # Its length up to the end marker. Phones put more images after that.
    length: int
    # Its height and width, upright.
    size: Size


class JpegFiles(NamedTuple):
    data: torch.Tensor
    # File i lies between `edges[i]` and `edges[i + 1]`.
    edges: NDArray[np.int64]
    # A row for each `JpegHeader`.
    headers: NDArray[np.int64]

    def content(self, number: int) -> bytes:
        return self.data.numpy()[self.edges[number] : self.edges[number + 1]].tobytes()


class Outputs(NamedTuple):
    """What to make. Each array has an entry for each view."""

    views: ViewRows
    # The number of its file.
    files: NDArray[np.int64]
    # Its place in the result, and whether it is 3 x H x W there and not H x W x 3.
    first_pixels: NDArray[np.int64]
    is_planar: NDArray[np.bool_]


def inspect_files(contents: Sequence[bytes]) -> list[Jpeg | str]:
    """Return each file as a ``Jpeg``, or why it is not for the GPU."""
    headers = list(map(read_header, contents))
    starts = [len(data) if isinstance(h, str) else h.scan for data, h in zip(contents, headers, strict=True)]
    ends = cpu_backend().files.scan_ends(contents, starts)
    found: list[Jpeg | str] = []
    for data, header, end in zip(contents, headers, ends, strict=True):
        if isinstance(header, str):
            found.append(header)
        elif end > header.scan + 2:
            found.append(Jpeg(data, header, end, turned((header.height, header.width), header.orientation)))
        else:
            found.append(UNUSUAL)
    return found


def header_rows(jpegs: Sequence[Jpeg]) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable([jpeg.header for jpeg in jpegs]), np.int64).reshape(len(jpegs), -1)


def join_files(jpegs: Sequence[Jpeg], pin: bool) -> JpegFiles:
    """In a worker process, the bytes go straight into shared memory."""
    contents, _, lengths, _ = zip(*jpegs, strict=True)
    edges = np.cumsum([0, *lengths])
    size = int(edges[-1])
    if get_worker_info() is None:
        data = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin)
        cpu_backend().files.join(contents, lengths, data.numpy())
    else:
        parts = [memoryview(content)[:length] for content, length in zip(contents, lengths, strict=True)]
        data = bytes_for_collate(zip(edges.tolist(), parts, strict=False), size)
    return JpegFiles(data, edges, header_rows(jpegs))
