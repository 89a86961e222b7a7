"""The C kernel through ctypes. Each call takes a run of images, and holds the GIL only to pack its arguments."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.sample import Size
from lit_prefetch._storage.files import FILE_NAME_CODEC
from lit_prefetch.images._kernel.operations import Operations
from lit_prefetch.images.orientation import flips, turned
from lit_prefetch.images.view import Boxes, View, stored_box

Pixels = NDArray[np.uint8]
# Whether Pillow resizes vertically first, from the height and width before and after. These are numbers or arrays.
PassOrder = Callable[[Any, Any, int, int], Any]

VERSION = 4
FOLDER = Path(__file__).parent
_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
_TURNS = {orientation: (orientation >= 5, *flips(orientation)) for orientation in range(1, 9)}
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class Header(NamedTuple):
    height: int
    width: int
    exif: bytes


class KernelJob(NamedTuple):
    """A JPEG to decode at 1/``shrink``, or pixels that already are. ``size`` is upright and full."""

    source: bytes | Pixels
    size: Size
    orientation: int
    shrink: int
    views: Sequence[View]
    outs: Sequence[Pixels]


class Sources(NamedTuple):
    """N images as arrays: JPEG files, or the addresses of contiguous RGB pixels."""

    data: Sequence[bytes] | Sequence[int]
    byte_counts: NDArray[np.int64]
    # N x (height, width), as stored.
    sizes: NDArray[np.int64]
    # By how much to reduce each JPEG as it is decoded. It is 0 for pixels.
    shrinks: NDArray[np.int64] | int


class BoxCuts(NamedTuple):
    """A box among the decoded pixels of each of N upright images, to be resized into its one of the ``rows``."""

    boxes: Boxes
    interpolation: str
    out: Pixels
    rows: NDArray[np.int64]


# The kernel's two structures.
_IMAGE = np.dtype([("bytes", "q"), ("size", "q", 2), ("shrink", "q"), ("views", "q")])
_VIEW = np.dtype(
    [
        ("corner", "q", 2),
        ("size", "q", 2),
        ("turn", "q", 3),
        ("scaled", "q", 2),
        ("window", "q", 2),
        ("kept", "q", 2),
        *((name, "q") for name in ("upside_down", "mirror", "filter", "vertical_first", "out")),
    ]
)


def _address(values: NDArray[Any]) -> int:
    """Of a writable, contiguous array. This takes half the time of ``values.ctypes.data``."""
    return ctypes.addressof(ctypes.c_char.from_buffer(values))  # type: ignore[arg-type]


def _numbers(values: "array[int]") -> ctypes.c_void_p:
    return ctypes.c_void_p(values.buffer_info()[0])


def _pointers(values: Sequence[Any]) -> Any:
    pointers: Any = (ctypes.c_char_p * len(values))()
    pointers[:] = values  # This takes half the time of passing them to the constructor.
    return pointers


def _paths(paths: Sequence[str]) -> Any:
    return _pointers([b"" if "\0" in path else path.encode(*FILE_NAME_CODEC) for path in paths])


def _zeros(count: int) -> "array[int]":
    return array("q", bytes(8 * count))


def _load(folder: Path, name: str) -> ctypes.CDLL:
    path = next(folder.glob(f"{name}*.so"), None)
    if path is None:
        raise OSError("it was not built")
    functions = ctypes.CDLL(str(path))
    if functions.lp_version() != VERSION:
        raise OSError("it was built from another version")
    return functions


class Decoder:
    """The part of the kernel that needs libjpeg-turbo. Raises ``OSError`` if it was not built, or does not load."""

    def __init__(self, folder: Path = FOLDER) -> None:
        self._c = _load(folder, "libdecoder")
        self._c.lp_cannot_fail.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
        self.decode_region = ctypes.cast(self._c.lp_decode_region, ctypes.c_void_p)

    def headers(self, files: Sequence[bytes]) -> list[Header | None]:
        """``None`` for all but ordinary 8-bit grey and colour JPEGs."""
        sizes = array("q", map(len, files))
        facts = _zeros(4 * len(files))
        self._c.lp_headers(ctypes.c_int64(len(files)), _pointers(files), _numbers(sizes), _numbers(facts))
        rows = zip(files, facts[::4], facts[1::4], facts[2::4], facts[3::4], strict=True)
        return [Header(height, width, data[start:end]) if height else None for data, height, width, start, end in rows]

    def cannot_fail(self, data: bytes, size: Size) -> bool:
        """Whether this is an ordinary JPEG of one scan and this stored size, which is sure to decode with no error."""
        return bool(self._c.lp_cannot_fail(data, len(data), *size))


class Library:
    """Raises ``OSError`` if the kernel was not built, or does not load. Without a ``decoder`` it cuts only pixels."""

    def __init__(
        self, vertical_first: PassOrder, portable: bool = False, decoder: Decoder | None = None, folder: Path = FOLDER
    ) -> None:
        self._c = _load(folder, "libkernel")
        self._vertical_first = vertical_first
        self.decoder = decoder
        self.portable = portable or not self._c.lp_has_avx2()
        self.operations = Operations(self._c, self.portable)

    def cut(self, jobs: Sequence[KernelJob]) -> Sequence[int]:
        """Write each view into its ``out``. Gives, as each job, whether that was done."""
        sources: list[bytes | int] = []
        images: list[int] = []
        packed: list[int] = []
        for source, size, orientation, shrink, views, outs in jobs:
            if isinstance(source, bytes):
                sources.append(source)
                images += (len(source), *turned(size, orientation), shrink, len(views))
            elif source.flags.c_contiguous:
                sources.append(source.ctypes.data)
                images += (source.nbytes, *source.shape[:2], 0, len(views))
            else:
                raise ValueError("the kernel takes contiguous pixels")
            for view, out in zip(views, outs, strict=True):
                top, left, height, width, scaled, kept, mirror, interpolation, _, upside_down, flips_first = view
                if out.nbytes != 3 * kept[0] * kept[1]:
                    raise ValueError(f"a view of {kept} does not fit an array of {out.shape}")
                swap, rows_back, columns_back = _TURNS[orientation]
                if orientation != 1 or shrink != 1:
                    top, bottom, left, right = stored_box(view, size, orientation, shrink)
                    height = bottom - top
                    width = right - left
                if flips_first:
                    rows_back ^= mirror if swap else upside_down
                    columns_back ^= upside_down if swap else mirror
                    mirror = False
                    upside_down = False
                order = (
                    self._vertical_first(width, height, *scaled)
                    if swap
                    else self._vertical_first(height, width, *scaled)
                )
                row, column = (0, 0) if scaled == kept else view.window
                packed += (top, left, height, width, swap, rows_back, columns_back, *scaled, row, column, *kept)
                packed += (upside_down, mirror, _RADII[interpolation], order, _address(out))
        tables = (array("q", images), array("q", packed))
        done = _zeros(len(jobs))
        count = ctypes.c_int64(len(jobs))
        portable = ctypes.c_int64(self.portable)
        decode = None if self.decoder is None else self.decoder.decode_region
        self._c.lp_cut(count, _pointers(sources), *map(_numbers, tables), portable, decode, _numbers(done))
        return done

    def cut_boxes(self, sources: Sources, cuts: Sequence[BoxCuts], is_wanted: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Do what ``cut`` does, for the images that are wanted. Each is decoded once for all ``cuts``."""
        count = len(is_wanted)
        images = np.empty(count, _IMAGE)
        images["bytes"] = sources.byte_counts
        images["size"] = sources.sizes
        images["shrink"] = sources.shrinks
        images["views"] = is_wanted * len(cuts)  # The kernel leaves an image that has none.
        views = np.zeros((count, len(cuts)), _VIEW)
        for number, its_cuts in enumerate(cuts):
            self._fill(views[:, number], its_cuts)
        views = views.take(np.flatnonzero(is_wanted), axis=0)
        done = np.zeros(count, np.int64)
        if len(views):
            tables = [ctypes.c_void_p(_address(table)) for table in (images, views, done)]
            portable = ctypes.c_int64(self.portable)
            decode = None if self.decoder is None else self.decoder.decode_region
            self._c.lp_cut(ctypes.c_int64(count), _pointers(sources.data), *tables[:2], portable, decode, tables[2])
        return done

    def _fill(self, views: NDArray[Any], cuts: BoxCuts) -> None:
        boxes = cuts.boxes
        count, height, width, _ = cuts.out.shape
        views["corner"] = boxes.corner
        views["size"] = boxes.size
        views["scaled"] = (height, width)
        views["kept"] = (height, width)
        views["mirror"] = boxes.flip
        views["filter"] = _RADII[cuts.interpolation]
        views["vertical_first"] = self._vertical_first(boxes.size[:, 0], boxes.size[:, 1], height, width)
        row_addresses = _address(cuts.out) + 3 * height * width * np.arange(count)
        views["out"] = row_addresses[cuts.rows]

    def stamps(self, paths: Sequence[str]) -> bytes:
        """Return three int64 for each file: its inode, size and time of change in nanoseconds, or else zeros."""
        stamps = _zeros(3 * len(paths))
        self._c.lp_stamps(ctypes.c_int64(len(paths)), _paths(paths), _numbers(stamps))
        return stamps.tobytes()

    def read(self, paths: Sequence[str], spans: Sequence[tuple[int, int]] | None = None) -> list[bytes | None]:
        """Whole local files, or the bytes from a start to a stop in each. ``None`` for a read that fails."""
        count = ctypes.c_int64(len(paths))
        names = _paths(paths)
        if spans is None:
            starts = array("q", [-1]) * len(paths)
            sizes = _zeros(len(paths))
            self._c.lp_sizes(count, names, _numbers(sizes))
        else:
            starts = array("q", [start for start, _ in spans])
            sizes = array("q", [stop - start for start, stop in spans])
        buffers = [_new_bytes(None, max(0, size)) for _, size in zip(paths, sizes, strict=True)]
        self._c.lp_read(count, names, _numbers(starts), _numbers(sizes), _pointers(buffers))
        return [None if size < 0 else data for data, size in zip(buffers, sizes, strict=True)]
