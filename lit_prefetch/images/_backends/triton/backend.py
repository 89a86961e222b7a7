"""``TritonBackend``: copy a batch's files to the device, and launch the kernels in order."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv

from lit_prefetch._prefetch import cuda
from lit_prefetch._prefetch.copying import pin, to_device
from lit_prefetch.images._backends.self_check import PassOrder
from lit_prefetch.images._backends.triton import augment, entropy, jobs, pixels, resize, tables
from lit_prefetch.images._backends.triton.inputs import Jpeg, JpegFiles, Outputs, inspect_files, join_files
from lit_prefetch.images._backends.triton.jpeg_header import TOO_LARGE, UNUSUAL
from lit_prefetch.images._backends.triton.layout import BatchLayout, FilePart
from lit_prefetch.images._plan import Pixels, Plan

# The most device memory for one batch's files and scratch arrays. It also keeps every offset within an int32.
SCRATCH_BYTES = 1 << 30
_WEIGHT_TILE = 256
# Why the CPU must redo a file, by its first flag.
_REASONS = {
    tables.BAD_MARKER.value: UNUSUAL,
    tables.UNSETTLED.value: "too flat or too noisy to decode in parallel",
    tables.BAD_STREAM.value: UNUSUAL,
    tables.BAD_RANGE.value: UNUSUAL,
    tables.NEAR_TIE.value: "a Lanczos weight too close to round safely",
}
# In place of a file's flags: no part had room for it.
_NOT_DECODED = -1
# Triton's interpreter keeps its state in globals. And one batch at a time holds scratch memory.
_launching = threading.Lock()


@dataclass(frozen=True)
class Tuning:
    """How the work is divided. The defaults were chosen on an H100."""

    # The bytes of a scan for each lane, and the lanes of a program.
    piece: int = 256
    lanes: int = 32
    # The launches of `settle`. Lanes that are out of step after them flag their file.
    turns: int = 4
    # The symbols between two tests of whether all lanes have finished.
    unroll: int = 4
    # How many elements a program takes at a time: bytes, rows of blocks, pixels, and entries of a lookup table.
    stuffed_tile: int = 256
    dct_tile: int = 256
    pixel_tile: int = 512
    table_tile: int = 256
    # The pixels that a program of the augmentations makes, and that one reads at a time for their statistics.
    augment_tile: int = 512
    statistics_tile: int = 4096
    # The most programs that share an image, after entropy decoding.
    spread: int = 64


# The interpreter's time goes by the number of operations, and hardly by their width.
FOR_INTERPRETER = Tuning(
    piece=32,
    lanes=4096,
    unroll=1,
    stuffed_tile=1 << 17,
    dct_tile=8192,
    pixel_tile=1 << 12,
    table_tile=4096,
    spread=1,
    augment_tile=1 << 12,
)


class Result(NamedTuple):
    # By the number of a file whose outputs are undefined: why the CPU must make them.
    left: dict[int, str]
    scratch_bytes: int


def _reason(flags: int) -> str:
    if flags == _NOT_DECODED:
        return TOO_LARGE
    return next(reason for flag, reason in _REASONS.items() if flags & flag)


class TritonBackend:
    def __init__(self, device: torch.device, vertical_first: PassOrder, tuning: Tuning) -> None:
        self.device = device
        self._vertical_first = vertical_first
        self._tuning = tuning

    def run(self, plans: Sequence[Plan], outs: Sequence[Sequence[Pixels]]) -> Sequence[int]:
        """Do what ``PillowBackend.run`` does. This brings the pixels back to the host, so it is for checks."""
        contents = [plan.source if isinstance(plan.source, bytes) and plan.shrink == 1 else b"" for plan in plans]
        jpegs = {number: file for number, file in enumerate(inspect_files(contents)) if isinstance(file, Jpeg)}
        if not jpegs:
            return [False] * len(plans)
        views = np.array([view for number in jpegs for view in plans[number].views])
        files = np.repeat(np.arange(len(jpegs)), [len(plans[number].views) for number in jpegs])
        arrays = [out for number in jpegs for out in outs[number]]
        edges = np.cumsum([0, *(array.size // 3 for array in arrays)])
        made = self.empty(3 * int(edges[-1]), torch.uint8)
        outputs = Outputs(views, files, edges[:-1], np.zeros(len(views), np.bool_))
        left = self.decode([join_files(list(jpegs.values()), pin=False)], outputs, made).left
        for array, part in zip(arrays, np.split(made.cpu().numpy(), 3 * edges[1:-1]), strict=True):
            array[...] = part.reshape(array.shape)
        done = {number for file, number in enumerate(jpegs) if file not in left}
        return [number in done for number in range(len(plans))]

    def decode(self, groups: Sequence[JpegFiles], outputs: Outputs, out: torch.Tensor) -> Result:
        """Write the views into the bytes of ``out`` on the current stream, and wait for that stream.

        The files are numbered on from group to group.
        """
        headers = np.concatenate([group.headers for group in groups])
        edges = np.cumsum(np.concatenate([[0], *(np.diff(group.edges) for group in groups)]))
        layout = BatchLayout(headers, edges, outputs, self._tuning.piece, self._vertical_first)
        is_cuda = self.device.type == "cuda"
        flags = torch.empty(len(headers), dtype=torch.int32, device="cpu", pin_memory=is_cuda).fill_(_NOT_DECODED)
        scratch_bytes = 0
        with _launching:
            for part in layout.parts(SCRATCH_BYTES):
                span = range(edges[part.files.start], edges[part.files.stop])
                flags[part.files].copy_(self._queue(part, groups, span, out), non_blocking=True)
                scratch_bytes = max(scratch_bytes, part.bytes_needed)
        if is_cuda:
            cuda.Event(torch.cuda.current_stream(self.device)).synchronize()
        left = {number: _reason(its_flags) for number, its_flags in enumerate(flags.tolist()) if its_flags}
        return Result(left, scratch_bytes)

    def finish(self, program: jobs.Program, views: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> int:
        """Do what ``finish_rows`` does, on the current stream. Return the bytes of scratch memory that it took."""
        with _launching:
            for part in program.parts:
                self._queue_rows(part, views, values, out[part.rows.start : part.rows.stop])
        return 4 * max(part.scratch_pixels for part in program.parts)

    def _queue_rows(self, part: jobs.RowPart, views: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        rows, _, height, width = out.shape
        tile = self._tuning.augment_tile
        words = to_device(torch.frombuffer(bytearray(part.words), dtype=torch.int32), self.device)
        buffers = self.empty(part.scratch_pixels + 1)
        lookups = self.empty(3 * 256 * rows, torch.uint8)
        self.launch(augment.widen, (cdiv(part.largest_area, tile), rows), words, views, buffers, TILE=tile)
        for first_word, count, with_tables, largest_area in part.rounds:
            arguments = (words, first_word, buffers, lookups)
            if with_tables:
                shape = {"TILE": self._tuning.statistics_tile, "num_warps": 16}
                self.launch(augment.make_tables, (3, with_tables), *arguments, **shape, enable_fp_fusion=False)
            grid = (cdiv(largest_area, tile), count)
            self.launch(augment.run_jobs, grid, *arguments, TILE=tile, enable_fp_fusion=False)
        layout = (width, height * width, out.stride(1), out.stride(3))
        grid = (cdiv(height * width, tile), rows)
        self.launch(augment.write_rows, grid, words, buffers, values, out, *layout, TILE=tile)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        kernel[grid](*arguments, **options)

    def empty(self, size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def _zeros(self, size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return self.empty(size, dtype).zero_()

    def _programs(self, elements: int, tile: int) -> int:
        return min(self._tuning.spread, int(cdiv(elements, tile)))

    def _queue(self, part: FilePart, groups: Sequence[JpegFiles], span: range, out: torch.Tensor) -> torch.Tensor:
        """Return the files' flags. No name here holds a stage's input, so it is freed once the stage is queued."""
        files = to_device(torch.from_numpy(part.file_table), self.device)
        self._resize(part, files, self._pixels(part, files, self._samples(part, files, groups, span)), out)
        return files[:, tables.FLAGS.value]

    def _copy_files(self, groups: Sequence[JpegFiles], span: range) -> torch.Tensor:
        """Return these bytes of all groups, end to end."""
        raw = self.empty(len(span), torch.uint8)
        group_start = 0
        for group in groups:
            start = max(span.start, group_start)
            stop = min(span.stop, group_start + len(group.data))
            if start < stop:
                data = group.data[start - group_start : stop - group_start]
                target = raw[start - span.start : stop - span.start]
                target.copy_(pin(data) if self.device.type == "cuda" else data, non_blocking=True)
            group_start += len(group.data)
        return raw

    def _coefficients(
        self, part: FilePart, files: torch.Tensor, raw: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the AC coefficients of the blocks that are needed, and the running sum of all DC differences."""
        tuning = self._tuning
        scratch = part.scratch
        pieces = len(part.owners)
        owners = to_device(torch.from_numpy(part.owners), self.device)
        lookups = self.empty(len(files) * 6 * tables.LOOKUP.value, torch.int16)
        grid: tuple[int, ...] = (len(files), 6, cdiv(tables.LOOKUP.value, tuning.table_tile))
        self.launch(entropy.build_lookups, grid, raw, files, lookups, TILE=tuning.table_tile, num_warps=1)

        # A lane reads up to three words, and one segment's end, past its own.
        clean = self.empty(pieces * tuning.piece + 16, torch.uint8)
        ends = self.empty(int(scratch.segments.sum()) + 1)
        sums = self._zeros(pieces + 1, torch.int64)
        rows = tuning.stuffed_tile // tuning.piece
        shape = {"PIECE": tuning.piece, "ROWS": rows, "num_warps": 1}
        grid = (cdiv(pieces, rows),)
        self.launch(entropy.unstuff, grid, raw, files, owners, sums, clean, ends, pieces, WRITE=False, **shape)
        sums = sums.cumsum(0)
        self.launch(entropy.unstuff, grid, raw, files, owners, sums, clean, ends, pieces, WRITE=True, **shape)

        programs = cdiv(pieces, tuning.lanes)
        entries = self.empty(pieces)
        exits = self.empty(pieces)
        counts = self._zeros(pieces + 1)
        borders = self.empty(tuning.turns * programs)
        shared = (files, owners, sums, clean.view(torch.uint32), ends, lookups, entries, exits)
        shape = {"PIECE": tuning.piece, "LANES": tuning.lanes, "UNROLL": tuning.unroll, "num_warps": 1}
        for turn in range(tuning.turns):
            self.launch(entropy.settle, (programs,), *shared, counts, borders, pieces, turn, **shape)
        counts = counts.cumsum(0, dtype=torch.int32)

        # dc[0] stays 0, so that the sum before any block can be read. The sums may wrap: only differences are used.
        coefficients = self._zeros(16 * int(scratch.blocks.sum()), torch.int64)
        dc = self._zeros(int(scratch.dc.sum()) + 1)
        self.launch(entropy.write_coefficients, (programs,), *shared, counts, coefficients, dc[1:], pieces, **shape)
        return coefficients.view(torch.int16), dc.cumsum(0, dtype=torch.int32)

    def _samples(self, part: FilePart, files: torch.Tensor, groups: Sequence[JpegFiles], span: range) -> torch.Tensor:
        tile = self._tuning.dct_tile
        blocks = part.scratch.blocks
        raw = self._copy_files(groups, span)
        coefficients, dc_sums = self._coefficients(part, files, raw)
        samples = self.empty(8 * int(blocks.sum()), torch.int64)
        grid = (self._programs(8 * int(blocks.max()), 4 * tile), len(files), 3)
        self.launch(pixels.inverse_dct, grid, raw, files, coefficients, dc_sums, samples, TILE=tile)
        return samples.view(torch.uint8)

    def _pixels(self, part: FilePart, files: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        tile = self._tuning.pixel_tile
        rgb = self.empty(int(part.scratch.pixels.sum()))
        grid = (self._programs(int(part.scratch.pixels.max()), tile), len(files))
        self.launch(pixels.to_rgb, grid, files, samples, rgb, TILE=tile)
        return rgb

    def _resize(self, part: FilePart, files: torch.Tensor, rgb: torch.Tensor, out: torch.Tensor) -> None:
        tile = self._tuning.pixel_tile
        views = to_device(torch.from_numpy(part.view_table), self.device)
        sides = part.view_table[:, [tables.OUT.value, tables.OUT_Y.value]]
        weights = self.empty(int(part.scratch.weights.sum()))
        between = self.empty(int(part.scratch.between.sum()))
        grid: tuple[int, ...] = (cdiv(int(sides.max()), _WEIGHT_TILE), len(views), 2)
        self.launch(resize.plan_weights, grid, files, views, weights, TILE=_WEIGHT_TILE, enable_fp_fusion=False)
        grid = (self._programs(int(part.scratch.between.max()), tile), len(views))
        self.launch(resize.resample, grid, files, views, weights, rgb, between, LAST=False, TILE=tile)
        grid = (self._programs(int(sides.prod(axis=1).max()), tile), len(views))
        self.launch(resize.resample, grid, files, views, weights, between, out, LAST=True, TILE=tile)
