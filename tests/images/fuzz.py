"""Mutated JPEGs, wild boxes and wild numbers through the kernel, under AddressSanitizer and UBSan.

Whatever the kernel accepts must also equal Pillow's result, and whatever the GPU's header parser accepts must decode.
Usage: python -m tests.images.fuzz [--rounds N] [--seed N]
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

KERNEL = Path(__file__).parents[2] / "lit_prefetch/images/_backends/c"


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([200, 700, len(data)])))
        size = rng.choice([1, 2, 30])
        data[at : at + rng.choice([0, size, size, size])] = rng.choice([rng.randbytes(size), b"\xff", b"", data[:size]])
    return bytes(data[: rng.randrange(1, len(data))] if rng.random() < 0.05 else data)


WILD_NUMBERS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-30, 1e30, -1e30, float("inf"), float("nan"), 2.0**31]


def fuzz_operations(rng, operations):
    """One random image through each operation. With tame numbers, the results must be Pillow's."""
    import numpy as np
    from PIL import Image, ImageFilter

    from lit_prefetch.images._table import Table

    def side():
        return rng.choice([1, 2, 3, rng.randint(1, 40), rng.randint(1, 200)])

    def numbers(count, low, high):
        return [
            rng.choice(WILD_NUMBERS) if wild and rng.random() < 0.3 else rng.uniform(low, high) for _ in range(count)
        ]

    wild, size, new = (
        rng.random() < 0.3,
        (side(), rng.randint(1, 9))[:: rng.choice([1, -1])],
        (side(), rng.randint(1, 9)),
    )
    pixels = np.frombuffer(rng.randbytes(3 * size[0] * size[1]), np.uint8).reshape(*size, 3).copy()
    image, hsv = (Image.frombytes(mode, size[::-1], pixels.tobytes()) for mode in ("RGB", "HSV"))
    radii, weights, matrix = numbers(2, 0, 14), numbers(11, -3, 9), numbers(6, -1.5, 1.5)
    resample = rng.choice([Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
    results = [
        (operations.blur(pixels, radii), lambda: image.filter(ImageFilter.GaussianBlur(tuple(radii)))),
        (
            operations.filter3(pixels, weights[:9], *weights[9:]),
            lambda: image.filter(ImageFilter.Kernel((3, 3), weights[:9], *weights[9:])),
        ),
        (operations.to_hsv(pixels), lambda: image.convert("HSV")),
        (operations.from_hsv(pixels), lambda: hsv.convert("RGB")),
        (
            operations.affine(pixels, new, matrix, resample == Image.Resampling.BICUBIC, b"abc"),
            lambda: image.transform(new[::-1], Image.Transform.AFFINE, matrix, resample, fillcolor=tuple(b"abc")),
        ),
    ]
    for number, (found, by_pillow) in enumerate(results):
        assert wild or found is None or found.tobytes() == by_pillow().tobytes(), (number, size, radii, weights, matrix)

    planar, table = rng.random() < 0.5, Table.of_scaling(*numbers(2, 0.001, 255))
    for _ in range(rng.randrange(3)):
        table = table.normalized(numbers(6, 0.1, 1))
    floats, normalized = np.empty(pixels.size, np.float32), np.empty(pixels.size, np.float32)
    operations.look_up(pixels, table, floats.ctypes.data, planar)
    entries = table.values()[range(3), pixels]
    assert floats.tobytes() == (entries.transpose(2, 0, 1) if planar else entries).tobytes()
    operations.normalize(floats.ctypes.data, pixels.size // 3, numbers(6, 0.1, 1), normalized.ctypes.data, planar)
    assert operations.matches(pixels, table, floats.ctypes.data, planar)
    floats.view(np.uint32)[rng.randrange(floats.size)] ^= 1
    assert not operations.matches(pixels, table, floats.ctypes.data, planar)


def loads_if_it_opens(data):
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data))
    except OSError:
        return False
    image.load()
    return True


def fuzz_header(kernel, data):
    """Return whether the GPU would take the file. If so, the kernels may follow its offsets, and it cannot fail."""
    import numpy as np

    from lit_prefetch.images._backends.pillow import FileOperations
    from lit_prefetch.images._backends.triton.jpeg_header import read_header
    from lit_prefetch.images.decode import Encoded
    from lit_prefetch.images.view import turned

    header = read_header(data)
    if isinstance(header, str):
        return False
    (end,) = kernel.files.scan_ends([data], [header.scan])
    assert [end] == FileOperations().scan_ends([data], [header.scan])
    if end <= header.scan + 2:
        return False
    assert max(header.quant_y, header.quant_cb, header.quant_cr) + 64 <= header.scan
    assert all(at + 16 + sum(data[at : at + 16]) <= header.scan for at in header[-6:] if at)
    kernel.files.join([data, data], [end, 1], joined := np.empty(end + 1, np.uint8))
    assert joined.tobytes() == data[:end] + data[:1]
    image = Encoded(data[:end], "the file")
    assert (turned(image.size, image.orientation), image.orientation) == (header[:2], header.orientation)
    assert header.height * header.width > 1 << 20 or image.pillow().size == (header.width, header.height)
    return True


def with_metadata(data):
    """The file with each kind of segment that Pillow parses."""
    from tests.images.jpegs import segment

    resolution = b"8BIM\x03\xed\0\0\0\0\0\x10" + bytes(16)
    bodies = {
        0xE1: b"Exif\0\0II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0\6\0\0\0" + bytes(4),
        0xE2: b"ICC_PROFILE\0\1\1data",
        0xED: b"Photoshop 3.0\0" + resolution,
        0xEE: b"Adobe\0\x64\0\0\0\0\1",
        0xE0: b"JFIF\0\1\1\0\0\1\0\1\0\0",
    }
    cuts = [(code, body[:length]) for code, body in bodies.items() for length in range(len(body) + 1)]
    return [data[:2] + segment(bytes([255, code]), body) + data[20:] for code, body in cuts]


def fuzz(folder, rounds, seed):
    import numpy as np
    from PIL import ImageFile

    from lit_prefetch.images._backends.c.backend import CBackend
    from lit_prefetch.images._backends.c.binding import load
    from lit_prefetch.images._backends.pillow import PillowBackend
    from lit_prefetch.images._backends.self_check import pass_order
    from lit_prefetch.images._plan import empty_outputs, plan_of_views
    from lit_prefetch.images.view import turned
    from tests.images.views import noise, random_view

    warnings.simplefilter("ignore")
    ImageFile.MAXBLOCK = 1 << 20
    libraries = load("libkernel", folder), load("libdecoder", folder)
    kernels = [CBackend(*libraries, pass_order(), portable) for portable in (False, True)]
    rng, seeds = random.Random(seed), []
    for size in ((1, 1), (9, 70), (83, 61)):
        for options in ({}, {"progressive": True}, {"restart_marker_blocks": 2}, {"exif": b"Exif\0\0II*\0"}):
            for image, subsampling in [(noise(*size), n) for n in range(3)] + [(noise(*size).convert("L"), -1)]:
                image.save(file := io.BytesIO(), "JPEG", subsampling=subsampling, **options)
                seeds.append(file.getvalue())
    annotated = with_metadata(seeds[1])
    accepted = compared = deferrable = for_the_gpu = 0
    for number in range(rounds):
        kernel, data = rng.choice(kernels), mutated(rng, rng.choice(seeds))
        if number % 4 == 0:
            fuzz_operations(rng, kernel.operations)
        for file in (data, mutated(rng, annotated[number % len(annotated)])):
            try:
                for_the_gpu += fuzz_header(kernel, file)
            except Exception as error:
                raise AssertionError((number, file)) from error
        (header,) = kernel.headers([data])
        if header is None or header.height * header.width > 1 << 20:
            assert not kernel.cannot_fail(data, (83, 61)), (number, data)
            continue
        if kernel.cannot_fail(data, header[:2]):
            deferrable += loads_if_it_opens(data)
        orientation, shrink, wild = rng.randint(1, 8), rng.choice([1, 1, 1, 2, 4, 8]), rng.random() < 0.2
        size = turned(header[:2], orientation)
        views = [random_view(rng, size) for _ in range(rng.randint(1, 2))]
        if wild:
            value, field = rng.choice([-1, 0, 1, 99, 2**31, 2**61, -(2**61)]), rng.randrange(6)
            changed = (value, 1)[:: rng.choice([1, -1])] if field > 3 else value
            views[0] = views[0]._replace(**{["top", "left", "height", "width", "scaled", "corner"][field]: changed})
        source = np.array(noise(*header[:2])) if number % 7 == 0 and shrink == 1 else data
        plan = plan_of_views(source, size, orientation, shrink, views)
        outs, expected = empty_outputs(plan), empty_outputs(plan)
        if not kernel.run([plan], [outs])[0]:
            continue
        accepted += 1
        # Pillow's own parser is stricter with some metadata than libjpeg.
        if not wild and shrink == 1 and PillowBackend().run([plan], [expected])[0]:
            compared += 1
            assert all(map(np.array_equal, outs, expected)), (number, views, data)
    counts = f"{accepted} accepted, {compared} compared with Pillow, {deferrable} deferrable, {for_the_gpu} for the GPU"
    print(f"{rounds} rounds: {counts}, no finding")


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
        flags += " -fsanitize=float-cast-overflow -shared -fPIC"
        sources = [source for source in KERNEL.glob("*.c") if source.name != "jpeg.c"]
        subprocess.run(["gcc", *flags.split(), *sources, "-lm", "-o", f"{work}/libkernel.so"], check=True)
        subprocess.run(["gcc", *flags.split(), KERNEL / "jpeg.c", "-ljpeg", "-o", f"{work}/libdecoder.so"], check=True)
        # The C++ runtime too, or the sanitizer cannot pass on torch's exceptions.
        runtimes = [
            subprocess.check_output(["gcc", f"-print-file-name=lib{n}.so"], text=True) for n in ("asan", "stdc++")
        ]
        settings = {"LD_PRELOAD": " ".join(map(str.strip, runtimes)), "ASAN_OPTIONS": "detect_leaks=0"}
        command = [sys.executable, "-m", "tests.images.fuzz", *sys.argv[1:], "--library", work]
        sys.exit(subprocess.run(command, env={**os.environ, **settings, "PYTHONMALLOC": "malloc"}).returncode)


if __name__ == "__main__":
    main()
