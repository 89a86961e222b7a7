"""Mutated JPEGs and wild boxes through the kernel, under AddressSanitizer and UBSan.

Whatever the kernel accepts must also equal Pillow's result. Usage: python -m tests.images.fuzz [--rounds N] [--seed N]
"""

import argparse
import io
import os
import random
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

KERNEL = Path(__file__).parents[2] / "lit_prefetch/images/_kernel"


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([200, 700, len(data)])))
        size = rng.choice([1, 2, 30])
        data[at : at + rng.choice([0, size, size, size])] = rng.choice([rng.randbytes(size), b"\xff", b"", data[:size]])
    return bytes(data[: rng.randrange(1, len(data))] if rng.random() < 0.05 else data)


def fuzz(library_path, rounds, seed):
    import numpy as np
    from PIL import Image, ImageFile

    from lit_prefetch.images._kernel import choice
    from lit_prefetch.images._kernel.native import KernelJob, Library
    from lit_prefetch.images._kernel.reference import pillow_view
    from lit_prefetch.images.orientation import turned
    from tests.images.views import noise, random_view

    warnings.simplefilter("ignore")
    ImageFile.MAXBLOCK = 1 << 20
    order = next(order for order in choice.PASS_ORDERS if choice._agrees(Library(order, False, library_path)))
    kernels, rng, seeds = (
        [Library(order, portable, library_path) for portable in (False, True)],
        random.Random(seed),
        [],
    )
    for size in ((1, 1), (9, 70), (83, 61)):
        for options in ({}, {"progressive": True}, {"restart_marker_blocks": 2}, {"exif": b"Exif\0\0II*\0"}):
            for image, subsampling in [(noise(*size), n) for n in range(3)] + [(noise(*size).convert("L"), -1)]:
                image.save(file := io.BytesIO(), "JPEG", subsampling=subsampling, **options)
                seeds.append(file.getvalue())
    accepted = compared = 0
    for number in range(rounds):
        kernel, data = rng.choice(kernels), mutated(rng, rng.choice(seeds))
        (header,) = kernel.headers([data])
        if header is None or header.height * header.width > 1 << 20:
            continue
        orientation, shrink, wild = rng.randint(1, 8), rng.choice([1, 1, 1, 2, 4, 8]), rng.random() < 0.2
        size = turned(header[:2], orientation)
        views = [random_view(rng, size) for _ in range(rng.randint(1, 2))]
        if wild:
            value, field = rng.choice([-1, 0, 1, 99, 2**31, 2**61, -(2**61)]), rng.randrange(6)
            changed = (value, 1)[:: rng.choice([1, -1])] if field > 3 else value
            views[0] = views[0]._replace(**{["top", "left", "height", "width", "scaled", "corner"][field]: changed})
        source = np.array(noise(*header[:2])) if number % 7 == 0 and shrink == 1 else data
        outs = [np.empty((*view.size, 3), np.uint8) for view in views]
        if not kernel.cut([KernelJob(source, size, orientation, shrink, views, outs)])[0]:
            continue
        accepted += 1
        if not wild and shrink == 1:
            try:
                stored = Image.open(io.BytesIO(data)).convert("RGB") if source is data else Image.fromarray(source)
            except OSError:  # Pillow's own parser is stricter with some metadata than libjpeg.
                continue
            compared += 1
            for view, out in zip(views, outs, strict=True):
                assert out.tobytes() == pillow_view(stored, size, orientation, 1, view).tobytes(), (number, view, data)
    print(f"{rounds} rounds: {accepted} accepted, {compared} compared with Pillow, no finding")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--library", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.library:
        return fuzz(options.library, options.rounds, options.seed)
    with tempfile.TemporaryDirectory() as work:
        flags = "-O1 -g -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover=all -Wall -Wextra -Werror"
        built = [*flags.split(), "-shared", "-fPIC", *KERNEL.glob("*.c"), "-ljpeg", "-lm", "-o", f"{work}/kernel.so"]
        subprocess.run(["gcc", *built], check=True)
        # The C++ runtime too, or the sanitizer cannot pass on torch's exceptions.
        runtimes = [
            subprocess.check_output(["gcc", f"-print-file-name=lib{n}.so"], text=True) for n in ("asan", "stdc++")
        ]
        settings = {"LD_PRELOAD": " ".join(map(str.strip, runtimes)), "ASAN_OPTIONS": "detect_leaks=0"}
        command = [sys.executable, "-m", "tests.images.fuzz", *sys.argv[1:], "--library", f"{work}/kernel.so"]
        sys.exit(subprocess.run(command, env={**os.environ, **settings, "PYTHONMALLOC": "malloc"}).returncode)


if __name__ == "__main__":
    main()
