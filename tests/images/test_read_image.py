import io
import json
import struct

import fsspec
import numpy as np
import pytest
from PIL import Image, ImageOps

from lit_prefetch import DataError, read_image
from tests.helpers import encode, picture


def tagged(orientation, kind="JPEG", image=None):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(image or picture(), kind, exif=exif)


def error(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


def test_every_kind_of_source_and_any_name(tmp_path):
    data, path = encode(picture(), "PNG"), tmp_path / "really_png.jpg"
    path.write_bytes(data)
    fsspec.filesystem("memory").pipe("/image", data)
    for source in (path, str(path), "memory://image", data, bytearray(data), io.BytesIO(data)):
        pixels = read_image(source)
        assert np.array_equal(pixels, picture()) and pixels.flags.writeable and pixels.flags.c_contiguous


@pytest.mark.parametrize("mode", Image.MODES)
def test_any_pillow_mode(mode):
    if mode.startswith(("BGR;", "I;16")) and mode != "I;16":
        pytest.skip("Pillow cannot convert to this mode")
    pixels = read_image(encode(picture(), "PNG"), mode=mode)
    assert pixels.shape == (60, 80, Image.getmodebands(mode))


def test_bgr_and_grey():
    data = encode(picture())
    assert np.array_equal(read_image(data, mode="BGR"), read_image(data)[..., ::-1])
    assert np.array_equal(read_image(data, mode="L")[..., 0], Image.open(io.BytesIO(data)).convert("L"))
    with pytest.raises(ValueError, match="RBG"):
        read_image(data, mode="RBG")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    data = tagged(orientation, kind)
    assert error(read_image(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) < 0.1
    assert error(read_image(data, exif=False), picture()) < 8


@pytest.mark.parametrize("junk", [b"Exif\0\0", b"Exif\0\0II*\0\xff\xff\xff\xff", b"Exif\0\0" + bytes(range(200))])
def test_good_pixels_survive_a_junk_exif_block(junk):
    assert np.array_equal(read_image(encode(picture(), exif=junk)), read_image(encode(picture())))


def test_true_tones():
    wide = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    for kind in ("PNG", "TIFF"):
        assert read_image(encode(wide, kind))[0].tolist() == [[0] * 3, [100] * 3, [255] * 3]
    assert error(read_image(encode(picture().convert("CMYK"), quality=95)), picture()) < 3
    clear = encode(Image.new("RGBA", (1, 1), (0, 0, 200, 0)), "PNG")
    assert read_image(clear).tolist() == [[[255] * 3]] and read_image(clear, background=None).tolist() == [
        [[0, 0, 200]]
    ]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
def test_a_cut_off_or_empty_file_is_an_error_with_its_path(tmp_path, kind, kept):
    data = encode(picture(200, 200), kind)
    (tmp_path / "broken").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(DataError, match="broken is"):
        read_image(tmp_path / "broken")


def test_a_thumbnail_does_not_hide_that_a_jpeg_is_cut_off():
    data = encode(picture(200, 200), exif=b"Exif\0\0" + encode(picture(8, 8)))
    with pytest.raises(DataError, match="cut short"):
        read_image(data[:-500])


def test_a_huge_image_is_refused_from_its_header():
    data = encode(picture())
    at = data.index(b"\xff\xc0") + 5
    with pytest.raises(DataError, match=r"60000x60000.*limit"):
        read_image(data[:at] + struct.pack(">HH", 60000, 60000) + data[at + 4 :])
    with pytest.raises(DataError, match="limit of 100 pixels"):
        read_image(encode(picture(), "PNG"), max_pixels=100)


@pytest.mark.slow
def test_real_images_come_out_as_a_viewer_shows_them(real_data):
    for name, facts in json.loads((real_data / "EXPECTED_IMAGES.json").read_text()).items():
        pixels, image = read_image(real_data / name), ImageOps.exif_transpose(Image.open(real_data / name))
        assert pixels.dtype == np.uint8 and pixels.shape == (*facts["upright_wh"][::-1], 3), name
        if image.mode.startswith("I"):
            values = np.asarray(image)
            grey = np.where(values == image.info.get("transparency"), 255, values / 257)
            assert error(pixels[..., 0], grey) < 0.5, name
        elif not (image.mode == "CMYK" and "icc_profile" in image.info):
            on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            assert error(pixels, on_white.convert("RGB")) < 0.1, name
    upright = read_image(real_data / "images/exif/Landscape_1.jpg")
    assert all(error(read_image(real_data / f"images/exif/Landscape_{n}.jpg"), upright) < 4 for n in range(9))


@pytest.mark.parametrize(("dtype", "top"), [("int32", 255), ("int32", 65535), ("float32", 1.02), ("float32", 255)])
def test_a_tiff_without_a_stated_range_shows_its_ramp(dtype, top):
    ramp = read_image(encode(Image.fromarray(np.linspace(0, top, 256).astype(dtype)[None]), "TIFF"))[0, :, 0]
    assert np.abs(ramp - np.arange(256)).max() <= 6
