"""`fuse` gives the original's bytes, type and layout, and leaves every generator where the original does."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image, ImageOps
from timm.data import transforms as timms
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from lit_prefetch import Loader, read_image
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import RandomResizedCrop, Views, fuse
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._context import current
from tests.helpers import encode, picture
from tests.images.test_read_image import tagged
from tests.images.views import noise

STATS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
BICUBIC, LANCZOS, NEAREST = (v1.InterpolationMode(name) for name in ("bicubic", "lanczos", "nearest"))


def classic(t, size=24):
    floats = [t.ToTensor()] if t is v1 else [t.ToImage(), t.ToDtype(torch.float32, scale=True)]
    return t.Compose([t.RandomResizedCrop(size), t.RandomHorizontalFlip(), *floats, t.Normalize(*STATS)])


def either(t):
    flips, tensor = [t.RandomHorizontalFlip(), t.RandomVerticalFlip()], t.PILToTensor()
    return {
        "classic": classic(t),
        "augment": [t.RandomResizedCrop(24, interpolation=BICUBIC), t.TrivialAugmentWide(), t.ToTensor()],
        "validation": [t.Resize(33), t.CenterCrop(28), t.ToTensor(), t.Normalize(*STATS, inplace=True)],
        "max_size": [t.Resize(30, LANCZOS, 41), tensor, t.ConvertImageDtype(torch.float32)],
        "flips_first": [*flips, t.Resize((40, 50)), t.RandomCrop((30, 20)), *flips, tensor],
        "crops_between": [t.RandomCrop(30, pad_if_needed=True), *flips, t.CenterCrop((21, 29)), t.RandomCrop(9)],
        "nested": [t.Compose([t.Resize(40), *flips]), t.RandomCrop(17), t.Resize(9), t.ToTensor()],
        "pads": [t.Resize(20), t.CenterCrop(25), t.RandomCrop(20, 4), t.ToTensor(), t.RandomErasing(1)],
        "grey": [t.Resize((9, 9)), t.Grayscale(), t.ToTensor(), t.Normalize([0.5], [0.2])],
        "lambda": [t.Resize(20), t.Lambda(ImageOps.exif_transpose), t.Lambda(np.array), t.ToTensor()],
        "nearest": [t.Resize(20, NEAREST), t.ToTensor()],
        "one_row": [t.Resize((1, 7)), t.ToTensor()],
    }


PIPELINES = {
    f"{name}-{label}": t.Compose(steps) if isinstance(steps, list) else steps
    for label, t in (("v1", v1), ("v2", v2))
    for name, steps in either(t).items()
} | {
    "timm-train": timm.data.create_transform(24, True, auto_augment="rand-m9", re_prob=0.5, interpolation="random"),
    "timm-eval": timm.data.create_transform(24, interpolation="bicubic"),
    "timm-border": timm.data.create_transform((3, 24, 32), crop_mode="border"),
    "timm-bytes": v1.Compose([timms.ResizeKeepRatio(30, 0.5, "random", 0.5), timms.MaybePILToTensor()]),
    "tensors_first": v2.Compose([v2.ToImage(), v2.RandomResizedCrop(9), v2.ToDtype(torch.float32, True)]),
    "pure": v2.Compose([*classic(v2).transforms, v2.ToPureTensor()]),
    "bare": v1.RandomResizedCrop(9),
    "ours_first": v1.Compose([RandomResizedCrop(16), v1.ColorJitter(0.4), v1.ConvertImageDtype(torch.float32)]),
    "views": Views([classic(v1), classic(v2, 9), np.array]),
}
FILES = [
    encode(noise(61, 83)),
    encode(noise(90, 37).convert("L"), progressive=True),
    tagged(6, image=noise(45, 70)),
    encode(noise(40, 40).convert("CMYK")),
    encode(noise(50, 44).convert("RGBA"), "PNG"),
    encode(noise(3, 2)),
    encode(noise(1, 90)),
    encode(noise(61, 83))[:-900],
    b"no image",
]


def facts(value):
    if isinstance(value, list | tuple):
        return [type(value), *map(facts, value)]
    if isinstance(value, dict):
        return {key: facts(item) for key, item in value.items()}
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return (
        (type(value), value.dtype, value.shape, value.stride(), value.numpy().tobytes())
        if torch.is_tensor(value)
        else value
    )


def outcome(function, source, seed=0):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    try:
        result = facts(function(source))
    except Exception as error:
        result = type(error)
    return result, torch.rand(()).item(), random.random(), np.random.rand()


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_the_same_result_and_draws(name, caplog):
    caplog.set_level("INFO")
    original = PIPELINES[name]
    fused = fuse(original)
    for seed in range(8 * len(FILES)):
        data = FILES[seed % len(FILES)]
        assert outcome(fused, data, seed) == outcome(lambda d: original(opened(d)), data, seed), seed
        if seed % len(FILES) < 5:
            images = [Image.open(io.BytesIO(data)) for _ in range(2)]
            assert outcome(fused, images[0], seed) == outcome(original, images[1], seed), seed
    assert "self-check" not in caplog.text


@pytest.mark.slow
def test_every_real_image(real_data):
    original = classic(v1, 64)
    fused, files = fuse(original), sorted(f for f in real_data.glob("[ip]*/**/*.*") if f.suffix not in (".md", ".txt"))
    assert len(files) > 450
    for seed, file in enumerate(files):
        assert outcome(fused, file, seed) == outcome(lambda f: original(Image.open(f).convert("RGB")), file, seed), file


def test_pillow_decodes_nothing(monkeypatch):
    fused = fuse(classic(v1))
    fused(FILES[0])  # The self-checks do use Pillow's decoder.
    monkeypatch.setattr(Image, "_getdecoder", None)
    assert fused(FILES[0]).shape == (3, 24, 24)


@pytest.mark.parametrize("change", ["pixels", "draws"])
def test_a_torchvision_whose_steps_behave_otherwise_is_followed(monkeypatch, change):
    real = v1.Resize.forward
    other = {"pixels": lambda s, x: ImageOps.mirror(real(s, x)), "draws": lambda s, x: (torch.rand(1), real(s, x))[1]}
    monkeypatch.setattr(v1.Resize, "forward", other[change])
    original = v1.Compose([v1.Resize(20), v1.ToTensor()])
    assert outcome(fuse(original), FILES[0]) == outcome(original, opened(FILES[0]))


def test_it_pickles_answers_for_the_original_and_follows_edits():
    original = classic(v1)
    fused = fuse(original)
    for clone in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused), fuse(fused)):
        assert outcome(clone, FILES[0]) == outcome(fused, FILES[0])
    assert fused.transforms is original.transforms and isinstance(fused, v1.Compose)
    edits = [
        lambda: setattr(original.transforms[0], "size", (9, 11)),
        lambda: setattr(original.transforms[-1], "mean", [0.1, 0.2, 0.3]),
        lambda: original.transforms[-1].mean.reverse(),
        lambda: original.transforms.insert(1, v1.Grayscale(3)),
        lambda: setattr(fused, "transforms", [v1.CenterCrop(5)]),
    ]
    for edit in edits:
        edit()
        assert outcome(fused, FILES[0]) == outcome(original, opened(FILES[0]))


def test_other_inputs_go_to_the_original():
    original, image = classic(v2), opened(FILES[0])
    boxes = tv_tensors.BoundingBoxes([[1, 2, 30, 40]], format="XYXY", canvas_size=(61, 83))
    assert outcome(lambda x: fuse(original)(*x), (image, boxes)) == outcome(lambda x: original(*x), (image, boxes))
    assert outcome(fuse(original), v1.PILToTensor()(image)) == outcome(original, v1.PILToTensor()(image))


@pytest.mark.parametrize("name", ["classic-v1", "augment-v2", "ours_first", "views"])
def test_built_in_datasets_fuse_by_their_own_rules(tmp_path, name, monkeypatch):
    (tmp_path / "data/a").mkdir(parents=True)
    clear = picture().convert("RGBA")
    clear.putalpha(90)
    for number, data in enumerate((tagged(6), encode(clear, "PNG"), FILES[0])):
        (tmp_path / f"data/a/{number}.jpg").write_bytes(data)
    original, kernel, decoded = PIPELINES[name], cpu_backend(), []
    data, real = ImageFolder(tmp_path / "data", original), kernel.run
    for index in range(3):
        image = Image.fromarray(read_image(data.sample_path(index)))
        assert outcome(lambda n: data[n][0], index) == outcome(original, image)
    monkeypatch.setattr(
        kernel, "run", lambda ps, outs: decoded.extend(p.views for p in ps if type(p.source) is bytes) or real(ps, outs)
    )
    monkeypatch.setattr(current, "several_views", False)
    data[2]
    assert len(decoded) == 1 and (name == "views" or (decoded[0][0].out_height, decoded[0][0].out_width) != (61, 83))


def test_albumentations_alone_or_after_a_built_in_crop(folder):
    import albumentations

    invert = albumentations.Compose([albumentations.InvertImg(p=1)])
    assert np.array_equal(ImageFolder(folder, invert)[0][0], 255 - read_image(folder / "cat/0.jpg"))
    crop = RandomResizedCrop(8)
    plain, inverted = (
        next(iter(Loader(ImageFolder(folder, t), 4, seed=0)))[0] for t in (crop, v1.Compose([crop, invert]))
    )
    assert torch.equal(inverted, 255 - plain.permute(0, 2, 3, 1))


def test_explain_counts_what_was_fused_and_leaves_the_generators_alone():
    state = torch.get_rng_state()
    text = fuse(v1.Compose([v1.RandomResizedCrop(64), v1.ToTensor()])).explain()
    assert text == "Fused, with the number of calls: decode (1), crop (1), resize (1), conversion to floats (1)."
    assert torch.equal(torch.get_rng_state(), state)
    assert "Not fused: " in fuse(v1.Resize(64, v1.InterpolationMode.NEAREST)).explain()
