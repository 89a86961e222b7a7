"""Compile each launch of `decode="gpu"` for real GPUs, on a machine that has none, and print what the code holds.

Usage: python -m tests.images.compile_ahead 75 80 90. It prints one JSON object for each GPU and kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch.utils.data import DataLoader
from torchvision.transforms import v2
from triton.backends.compiler import GPUTarget

from lit_prefetch import Loader, Prefetcher
from lit_prefetch.datasets import ImageRecords
from lit_prefetch.images import CenterCrop, RandomResizedCrop, Resize, Views
from lit_prefetch.images._backends import gpu, self_check
from lit_prefetch.images._backends.triton import backend
from lit_prefetch.images._plan import empty_outputs
from tests.images import jpegs, scripts
from tests.images.stand_ins import using

FLOAT_ARITHMETIC = re.compile(r"\b(?:fma|mad|div|rcp|mul|add|sub|sin|cos)(?:\.\w+)*\.f(?:32|64)\b")


class Driver:
    """All that Triton asks of CUDA in order to compile."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda _: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


class Compiling(backend.TritonBackend):
    """Triton does all that it does for a launch, but the launch."""

    def __init__(self):
        super().__init__(torch.device("cpu"), self_check.pass_order(), backend.Tuning())
        self.variants = {}

    def launch(self, kernel, grid, *arguments, **options):
        assert all(type(side) is int and side > 0 for side in grid) and max(grid[1:], default=0) < 1 << 16
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        self.variants[compiled.hash] = compiled


def variants_of_the_self_check():
    compiling, plans = Compiling(), gpu.self_check_plans()
    compiling.run(plans, list(map(empty_outputs, plans)))
    with patch.object(torch, "equal", lambda *_: True):  # Nothing has run.
        gpu.gpu_steps(compiling)
    return compiling.variants


def variants_of_loaders():
    compiling = Compiling()
    records = [(file, 0) for file in jpegs.for_the_gpu(np.random.default_rng(0))]
    crops = [RandomResizedCrop(7), CenterCrop((300, 1), interpolation="lanczos"), Resize((16, 16))]
    with using(compiling), patch.object(backend, "SCRATCH_BYTES", 1 << 20):
        for transform in (*crops, Views(crops)):
            for batch_size in (1, 16, 45):
                list(Prefetcher(Loader(ImageRecords(records, transform), batch_size), "cpu", decode="gpu"))
        for dtype, size in ((torch.uint8, (16, 16)), (torch.bfloat16, (5, 3)), (torch.float32, (33, 64))):
            floats = [v2.ToImage(), v2.ToDtype(dtype), v2.RandomErasing()]
            dataset = scripts.Files(
                [file for file, _ in records], v2.Compose([v2.Resize(size), v2.RandAugment(), *floats])
            )
            for batch_size in (1, 16):
                loader = DataLoader(dataset, batch_size, num_workers=1, multiprocessing_context="fork")
                list(Prefetcher(loader, "cpu", decode="gpu"))
    return compiling.variants


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    stack = int(re.search(r"STACK:(\d+)", usage)[1])
    return {
        "gpu": compiled.metadata.target.arch,
        "kernel": compiled.name,
        "spilled bytes": stack,
        "layout changes": compiled.asm["ttgir"].count("convert_layout"),
        "barriers": len(re.findall(r"\bbar(?:\.warp)?\.sync", compiled.asm["ptx"])),
        "float arithmetic": sorted(set(FLOAT_ARITHMETIC.findall(compiled.asm["ptx"]))),
        "doubles": sorted(set(re.findall(r"\b0d[0-9A-F]{16}", compiled.asm["ptx"]))),
    }


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        triton.runtime.driver.set_active(Driver(capability))
        variants = variants_of_the_self_check()
        assert variants.keys() == variants_of_loaders().keys(), "a kernel would be compiled after the self-check"
        for variant in variants.values():
            print(json.dumps(describe(variant)), flush=True)
