"""The C kernel as a backend. Each call takes a run of images, and holds the GIL only to pack its arguments."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch._utils.file_versions import STAMP
from lit_prefetch._utils.files import FILE_NAME_CODEC
from lit_prefetch.images._backends.c.binding import address, numbers, pointers, zeros
from lit_prefetch.images._backends.c.operations import Operations
from lit_prefetch.images._backends.pillow import FileOperations, Header, PillowBackend
from lit_prefetch.images._backends.self_check import PassOrder
from lit_prefetch.images._plan import Pixels, Plan, StoredView, ViewRows, columns_of

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def _paths(paths: Sequence[str]) -> Any:
    return pointers([b"" if "\0" in path else path.encode(*FILE_NAME_CODEC) for path in paths])


class CFileOperations(FileOperations):
    def __init__(self, kernel: ctypes.CDLL) -> None:
        self._c = kernel

    def stamps(self, paths: Sequence[str]) -> list[bytes]:
        stamps = zeros(3 * len(paths))
        self._c.lp_stamps(ctypes.c_int64(len(paths)), _paths(paths), numbers(stamps))
        packed = stamps.tobytes()
        return [packed[start : start + STAMP.size] for start in range(0, len(packed), STAMP.size)]

    def read(self, paths: Sequence[str], spans: Sequence[tuple[int, int]] | None = None) -> list[bytes | None]:
        count = ctypes.c_int64(len(paths))
        names = _paths(paths)
        if spans is None:
            starts = array("q", [-1]) * len(paths)
            sizes = zeros(len(paths))
            self._c.lp_sizes(count, names, numbers(sizes))
        else:
            starts = array("q", [start for start, _ in spans])
            sizes = array("q", [stop - start for start, stop in spans])
        buffers = [_new_bytes(None, max(0, size)) for _, size in zip(paths, sizes, strict=True)]
        self._c.lp_read(count, names, numbers(starts), numbers(sizes), pointers(buffers))
        return [None if size < 0 else data for data, size in zip(buffers, sizes, strict=True)]

    def scan_ends(self, jpegs: Sequence[bytes], starts: Sequence[int]) -> Sequence[int]:
        sizes = array("q", map(len, jpegs))
        offsets = array("q", starts)
        self._c.lp_scan_ends(ctypes.c_int64(len(jpegs)), pointers(jpegs), numbers(sizes), numbers(offsets))
        return offsets

    def join(self, files: Sequence[bytes], lengths: Sequence[int], out: NDArray[np.uint8]) -> None:
        sizes = array("q", lengths)
        self._c.lp_join(ctypes.c_int64(len(files)), pointers(files), numbers(sizes), ctypes.c_void_p(address(out)))


# The kernel's two structures.
_IMAGE = np.dtype([("bytes", "q"), ("size", "q", 2), ("shrink", "q"), ("views", "q")])
_VIEW = np.dtype([("view", "q", len(StoredView._fields)), ("vertical_first", "q"), ("out", "q")])


class Sources(NamedTuple):
    """N images as arrays: JPEG files, or the addresses of contiguous RGB pixels."""

    data: Sequence[bytes] | Sequence[int]
    byte_counts: NDArray[np.int64]
    # N x (height, width), as stored.
    sizes: NDArray[np.int64]
    # By how much to reduce each JPEG as it is decoded. It is 0 for pixels.
    shrinks: NDArray[np.int64] | int


class Cuts(NamedTuple):
    """A view of each of N images that are stored upright, to be written into its one of the ``rows`` of ``out``."""

    views: ViewRows
    out: Pixels
    rows: NDArray[np.int64]


class CBackend(PillowBackend):
    """Without a ``decoder``, which is the part that needs libjpeg-turbo, it runs only plans of pixels."""

    def __init__(
        self, kernel: ctypes.CDLL, decoder: ctypes.CDLL | None, vertical_first: PassOrder, portable: bool = False
    ) -> None:
        self._c = kernel
        self._decoder = decoder
        self._vertical_first = vertical_first
        self._portable = portable or not kernel.lp_has_avx2()
        self._decode_region = None
        if decoder is not None:
            decoder.lp_cannot_fail.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
            self._decode_region = ctypes.cast(decoder.lp_decode_region, ctypes.c_void_p)
        self.decodes_regions = decoder is not None
        self.operations = Operations(kernel, self._portable)
        self.files = CFileOperations(kernel)
        super().__init__(f"the native kernel ({'portable C' if self._portable else 'AVX2'})")

    def run(self, plans: Sequence[Plan], outs: Sequence[Sequence[Pixels]]) -> Sequence[int]:
        sources: list[bytes | int] = []
        images: list[int] = []
        views: list[int] = []
        for plan, its_outs in zip(plans, outs, strict=True):
            source = plan.source
            if isinstance(source, bytes):
                sources.append(source)
                images += (len(source), *plan.size, plan.shrink, len(plan.views))
            elif source.flags.c_contiguous:
                sources.append(source.ctypes.data)
                images += (source.nbytes, *source.shape[:2], 0, len(plan.views))
            else:
                raise ValueError("the kernel takes contiguous pixels")
            for view, out in zip(plan.views, its_outs, strict=True):
                if out.nbytes != 3 * view.out_height * view.out_width:
                    raise ValueError(f"{view} does not fit an array of {out.shape}")
                box = (view.width, view.height) if view.swap else (view.height, view.width)
                views += view
                views += (self._vertical_first(*box, view.scaled_height, view.scaled_width), address(out))
        image_table = array("q", images)
        view_table = array("q", views)
        done = zeros(len(plans))
        self._cut(sources, numbers(image_table), numbers(view_table), numbers(done))
        return done

    def run_arrays(self, sources: Sources, cuts: Sequence[Cuts], is_wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Do what ``run`` does, for the images that are wanted. Each is decoded once for all ``cuts``."""
        count = len(is_wanted)
        images = np.empty(count, _IMAGE)
        images["bytes"] = sources.byte_counts
        images["size"] = sources.sizes
        images["shrink"] = sources.shrinks
        images["views"] = is_wanted * len(cuts)  # The kernel leaves an image that has none.
        views = np.empty((count, len(cuts)), _VIEW)
        for number, (rows_of_views, out, rows) in enumerate(cuts):
            view = columns_of(rows_of_views)
            its = views[:, number]
            its["view"] = rows_of_views
            its["vertical_first"] = self._vertical_first(view.height, view.width, view.scaled_height, view.scaled_width)
            its["out"] = (address(out) + out.strides[0] * np.arange(len(out)))[rows]
        views = views.take(np.flatnonzero(is_wanted), axis=0)
        done = np.zeros(count, np.int64)
        if len(views):
            self._cut(sources.data, *(ctypes.c_void_p(address(table)) for table in (images, views, done)))
        return done

    def _cut(
        self, sources: Sequence[bytes | int], images: ctypes.c_void_p, views: ctypes.c_void_p, done: ctypes.c_void_p
    ) -> None:
        count = ctypes.c_int64(len(sources))
        portable = ctypes.c_int64(self._portable)
        self._c.lp_cut(count, pointers(sources), images, views, portable, self._decode_region, done)

    def headers(self, files: Sequence[bytes]) -> list[Header | None]:
        """``None`` for all but ordinary 8-bit grey and colour JPEGs."""
        if self._decoder is None:
            return super().headers(files)
        sizes = array("q", map(len, files))
        facts = zeros(4 * len(files))
        self._decoder.lp_headers(ctypes.c_int64(len(files)), pointers(files), numbers(sizes), numbers(facts))
        rows = zip(files, facts[::4], facts[1::4], facts[2::4], facts[3::4], strict=True)
        return [Header(height, width, data[start:end]) if height else None for data, height, width, start, end in rows]

    def cannot_fail(self, data: bytes, size: Size) -> bool:
        return self._decoder is not None and bool(self._decoder.lp_cannot_fail(data, len(data), *size))
