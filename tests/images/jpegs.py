"""JPEG files of every kind, sound and damaged, for the GPU's decoder. `make gpu-check` uses them too."""

import io

import numpy as np
from PIL import Image, ImageFile

ImageFile.MAXBLOCK = max(ImageFile.MAXBLOCK, 1 << 22)  # Optimised tables need the whole file in one buffer.
SAMPLINGS = ("4:4:4", "4:2:2", "4:2:0", "4:4:0", "grey")
FRAME, SCAN, HUFFMAN, QUANT, END = (bytes([255, code]) for code in (0xC0, 0xDA, 0xC4, 0xDB, 0xD9))


def textured(rng, height, width, detail=3):
    """With a `detail` of 1 it is noise."""
    coarse = rng.integers(0, 256, (-(-height // detail), -(-width // detail), 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def jpeg(image, sampling="4:2:0", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    if sampling == "grey":
        return saved(image.convert("L"), **options)
    if sampling != "4:4:0":
        return saved(image, subsampling=sampling, **options)
    # Pillow cannot write this one. A 4:2:2 file with its sides and its factors swapped is a valid one.
    data = bytearray(saved(image, subsampling="4:2:2", **options))
    at = data.index(FRAME + b"\0\x11")
    data[at + 5 : at + 9] = data[at + 7 : at + 9] + data[at + 5 : at + 7]
    data[at + 11] = 0x12
    return bytes(data)


def segment(marker, body):
    return marker + (len(body) + 2).to_bytes(2, "big") + body


def with_equal_tables(rng, luma_factors=0x11, table_of_chroma=0):
    """A colour file of 3 x 4 MCUs, whose components have the same Huffman tables. Its scan is that of a grey file."""
    h, v = divmod(luma_factors, 16)
    faint = textured(rng, 8 * 3, 8 * 4 * (h * v + 2)).point(lambda value: 112 + value // 8)
    data = jpeg(faint, "grey", quality=95)
    tables = data[data.index(HUFFMAN) : data.index(SCAN)]
    copies = tables.replace(HUFFMAN + b"\0\x1f\0", HUFFMAN + b"\0\x1f\x01").replace(b"\0\xb5\x10", b"\0\xb5\x11")
    frame = bytes([8, 0, 8 * 3 * v, 0, 8 * 4 * h, 3, 1, luma_factors, 0, 2, 0x11, 0, 3, 0x11, 0])
    scan = bytes([3, 1, 0, 2, 0x11 * table_of_chroma, 3, 0x11 * table_of_chroma, 0, 63, 0])
    header = data[: data.index(FRAME)] + segment(FRAME, frame) + tables + copies + segment(SCAN, scan)
    return header + data[data.index(SCAN) + 10 :]


def for_the_gpu(rng, height=45, width=61):
    """Sound files of every kind that the GPU decodes."""
    image = textured(rng, height, width)
    options = [{"quality": 10}, {"quality": 95, "optimize": True}, {"restart_marker_blocks": 2}]
    files = [jpeg(image, sampling, **some) for sampling in SAMPLINGS for some in options]
    files += [jpeg(textured(rng, *size, 1), sampling) for sampling in SAMPLINGS for size in ((1, 1), (5, 4), (17, 5))]
    files += [jpeg(image, SAMPLINGS[orientation % 5], orientation) for orientation in range(1, 9)]
    files += [with_equal_tables(rng, factors, table) for factors in (0x11, 0x22) for table in (0, 1)]
    flat = Image.new("RGB", (48, 32), "white")
    two_images = saved(image, "MPO", save_all=True, append_images=[flat])
    return [*files, jpeg(flat), two_images, jpeg(image) + b"a trailer", jpeg(image, comment=b"\xff\xd9")]


def for_the_cpu(rng, height=45, width=61):
    """Sound files of every kind that the GPU leaves, each with a word of its reason."""
    image = textured(rng, height, width)
    plain = jpeg(image, "4:4:4")
    # Six blocks make an MCU of 4:1:1, as they make one of 4:2:0.
    quartered = jpeg(image.resize((32, 32))).replace(b"\x03\x01\x22", b"\x03\x01\x41", 1)
    return [
        (saved(image, "PNG"), "not JPEG"),
        (saved(image.convert("RGBA"), "WEBP"), "not JPEG"),
        (jpeg(image, progressive=True, orientation=6), "progressive"),
        (saved(image.convert("CMYK")), "CMYK"),
        (saved(image, keep_rgb=True), "RGB-coded"),
        (saved(image, qtables=[[300] * 64] * 2), "unusual"),
        (quartered, "unusual"),
        (plain[:-2] + b"\xff\xff" + END, "unusual"),
        (plain.replace(QUANT, b"\xff" + QUANT, 1), "unusual"),
    ]


def damaged(rng, data):
    """The file with one fault, most often in its scan."""
    scan, data = data.index(SCAN) + 14, bytearray(data)
    at, kind = int(rng.integers(scan, len(data) - 2)), rng.integers(7)
    if kind < 2:
        data[at] ^= 1 << int(rng.integers(8))
    elif kind == 2:
        del data[at : min(at + int(rng.integers(1, 40)), len(data) - 2)]
    elif kind == 3:
        data[at:at] = bytes([255, int(rng.choice([0, 255, 0xD0, 0xD1, 0xD9, 0xC4]))])
    elif kind == 4:
        data[at:] = END * int(rng.integers(2))
    elif kind == 5:
        data[int(rng.integers(data.index(HUFFMAN), scan))] = int(rng.integers(256))
    else:  # Coarser steps than the encoder used give huge coefficients.
        at = data.index(QUANT) + 5
        data[at : at + 64] = bytes(min(255, step * int(rng.integers(1, 12))) for step in data[at : at + 64])
    return bytes(data)


def damaged_files(rng, count, height=45, width=61):
    image = textured(rng, height, width)
    options = [{"quality": 80}, {"optimize": True, "restart_marker_blocks": 5}]
    sound = [jpeg(image, sampling, **some) for sampling in SAMPLINGS for some in options]
    return [damaged(rng, sound[number % len(sound)]) for number in range(count)]
