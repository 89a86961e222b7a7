"""Ordinary scripts that notice when their dataset, their transform or Pillow is not quite their own."""

import functools
import io
import re
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image, ImageFile, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, get_worker_info
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from lit_prefetch import PrefetchCallback, Prefetcher, diagnose
from lit_prefetch._report.advice import advice
from lit_prefetch._report.stats import StageStats
from lit_prefetch.images import decode
from tests.helpers import encode, picture, trainer
from tests.images.spawned import set_label
from tests.images.test_fuse import STATS, facts
from tests.images.test_read_image import tagged
from tests.lightning.test_fusing import Model, classic, fit, timms_loader
from tests.lightning.test_report import loading_of

pytestmark = pytest.mark.usefixtures("forked")
PIPELINE = classic(v1)


class Photos:
    def __init__(self, root, transform=PIPELINE):
        self.paths, self.transform = sorted(root.glob("*/*")), transform

    def __len__(self):
        return len(self.paths)

    def open(self, index):
        return Image.open(self.paths[index]).convert("RGB")

    def __getitem__(self, index):
        return self.transform(self.open(index)), index


@pytest.fixture
def as_stock(capsys):
    """Compare a fit under the callback with stock's. Gives the batches."""

    def compare(make, is_fused=True, **options):
        runs = [
            fit(DataLoader(make(), 4, **{"num_workers": 2, **options}), ours, max_epochs=1)
            for ours in ([], [PrefetchCallback()])
        ]
        assert runs[0] == runs[1]
        assert ("operations that ran faster" in capsys.readouterr().out) == is_fused
        return runs[1][0]["train"]

    return compare


def test_a_replaced_pil_loader_runs(folder, as_stock, monkeypatch):
    for number, path in enumerate(folder.glob("*/*")):
        path.write_bytes(tagged(6, image=picture(seed=number)))
    sideways = as_stock(lambda: datasets.ImageFolder(folder, PIPELINE))
    monkeypatch.setattr(datasets.folder, "pil_loader", lambda p: ImageOps.exif_transpose(Image.open(p)).convert("RGB"))
    assert as_stock(lambda: datasets.ImageFolder(folder, PIPELINE)) != sideways


@pytest.mark.parametrize(
    ("reduce", "is_fused"), [(lambda x: x.thumbnail((80, 80)), True), (lambda x: x.draft("RGB", (80, 80)), False)]
)
def test_a_reduced_decode_inside_the_pipeline(folder, as_stock, reduce, is_fused):
    for number, path in enumerate(folder.glob("*/*")):
        picture(340, 420, number).save(path)

    class Unconverted(Photos):
        def open(self, index):
            return Image.open(self.paths[index])

    def reduced(image):
        reduce(image)
        return image

    steps = [reduced, v1.Resize((48, 48)), v1.Lambda(lambda x: x.convert("RGB")), v1.ToTensor(), v1.Normalize(*STATS)]
    as_stock(lambda: Unconverted(folder, v1.Compose(steps)), is_fused)


def test_a_cache_that_is_keyed_on_the_dataset(folder, as_stock):
    class Cached(Photos):
        @functools.cache  # noqa: B019
        def __getitem__(self, index):
            return super().__getitem__(index)

    data = Cached(folder)
    samples = [data[index] for index in range(len(data))]
    batches = as_stock(lambda: data, is_fused=False)
    assert batches[0] == facts(torch.utils.data.default_collate(samples[:4]))


def test_the_transform_is_the_users_own(folder, as_stock):
    class Asking(Photos):
        def __getitem__(self, index):
            own = self.transform
            assert [own is PIPELINE, own == PIPELINE, own in {PIPELINE}, type(own) is v1.Compose] == [True] * 4
            return own(ImageOps.autocontrast(self.open(index)).resize((70, 70))), index

    as_stock(lambda: Asking(folder))


def test_the_class_is_the_users_own(folder, as_stock):
    class Counting(Photos):
        labels, loaded = {}, 0

        @classmethod
        def read_labels(cls):
            cls.labels = {"0.jpg": 7}

        def __getitem__(self, index):
            self.read_labels()
            type(self).loaded += 1
            label = first_label.get(type(self), 0) + Counting.labels.get(self.paths[index].name, 0)
            return super().__getitem__(index)[0], label, Counting.loaded

    first_label = {Counting: 1000}
    _, _, labels, counts = as_stock(lambda: Counting(folder))[0]
    assert labels == facts(torch.tensor([1007, 1000, 1000, 1000]))
    assert counts == facts(torch.tensor([1, 2, 3, 4]))


class Retrying(Photos):
    def __getitem__(self, index, retry=0):
        try:
            return self.transform(Image.open(self.paths[index] if index != 2 else "missing").convert("RGB")), retry
        except FileNotFoundError:
            return self.__getitem__(index + 1, retry=retry + 1)


class CallsSuper(datasets.ImageFolder):
    def __getitem__(self, index):
        return super(type(self), self).__getitem__(index)


class WithProperty(datasets.ImageFolder):
    @property
    def samples(self):
        return self._samples

    @samples.setter
    def samples(self, value):
        self._samples = value


@pytest.mark.parametrize("kind", [Retrying, CallsSuper, WithProperty])
def test_datasets_that_rely_on_their_own_class(folder, as_stock, kind):
    as_stock(lambda: kind(folder, PIPELINE))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image + torch.rand(3, 64, 64),
        lambda image: image.mul_(2),
        lambda image: (image.numpy().__setitem__((2, 63, 63), 0.5), image)[1],  # torch does not see this write.
        lambda image: image.transpose(1, 2),
    ],
)
def test_a_wrapped_getitem_gets_a_tensor_and_may_change_it(folder, as_stock, monkeypatch, change):
    original = datasets.DatasetFolder.__getitem__

    def changing(self, index):
        image, label = original(self, index)
        return change(image) if index % 4 == 3 else image, label

    monkeypatch.setattr(datasets.DatasetFolder, "__getitem__", changing)
    as_stock(lambda: datasets.ImageFolder(folder, PIPELINE))


def test_a_worker_init_fn_that_reads_a_sample(folder, as_stock):
    def check(_):
        assert get_worker_info().dataset[0][0].shape == (3, 64, 64)

    as_stock(lambda: datasets.ImageFolder(folder, PIPELINE), worker_init_fn=check)


def test_a_sample_touches_only_its_own_part_of_a_large_concat_dataset(folder):
    touched = set()

    class Part(Photos):
        def __init__(self):
            self.paths, self.transform = paths, PIPELINE

        def __getattribute__(self, name):
            if get_worker_info() is not None:
                touched.add(id(self))
            return super().__getattribute__(name)

        def __getitem__(self, index):
            return super().__getitem__(index)[0], len(touched)

    paths = sorted(folder.glob("*/*"))[:2]
    loader = DataLoader(ConcatDataset([Part() for _ in range(5000)]), 8, True, num_workers=1)
    stock, ours = (fit(loader, callbacks, max_steps=2) for callbacks in ([], [PrefetchCallback()]))
    assert ours == stock


def test_a_dataset_that_reads_a_data_loader_of_its_own(folder, as_stock):
    class Nested(Photos):
        def __getitem__(self, index):
            images, _ = next(iter(DataLoader(Photos(folder), 2)))
            return images.sum(0), index

    def peek(_):
        assert next(iter(DataLoader(Photos(folder), 2)))[0].shape == (2, 3, 64, 64)

    as_stock(lambda: Nested(folder), worker_init_fn=peek)


class Checked(dict):
    def update(self, other):
        assert all(map(torch.is_tensor, other.values()))
        super().update(other)


def test_a_sample_of_the_users_own_container_class_holds_only_tensors(folder, as_stock):
    class Records(Photos):
        def __getitem__(self, index):
            return Checked(image=super().__getitem__(index)[0])

    as_stock(lambda: Records(folder))


@pytest.mark.parametrize(("owner", "name"), [(Image.Image, "resize"), (ImageFile.ImageFile, "load")])
@pytest.mark.parametrize("where", ["before", "in the worker"])
def test_a_function_of_pillow_that_the_script_has_replaced_runs(folder, as_stock, monkeypatch, owner, name, where):
    def replace(_=None):
        original = getattr(owner, name)

        @functools.wraps(original)
        def marking(image, *args, **kwargs):
            result = original(image, *args, **kwargs)
            (result if name == "resize" else image).im.paste((9, 9, 9), (0, 0, 40, 40))
            return result

        monkeypatch.setattr(owner, name, marking)

    if where == "before":
        replace()
    as_stock(lambda: Photos(folder), is_fused=False, worker_init_fn=None if where == "before" else replace)


def damaged_files():
    whole = encode(picture(200, 300), quality=95)
    table, middle = whole.index(b"\xff\xc4"), len(whole) // 2
    return [
        whole[:middle],
        whole[:-300],
        whole[: table + 5] + b"\x09" + whole[table + 6 :],  # More codes of one bit than there can be.
        whole[: table + 5] + b"\x02\x00\x04" + whole[table + 8 :],
        whole[:middle] + b"\xff\xc0\x00\x11" + whole[middle:],
        whole[:middle] + whole[middle + 500 :],
        whole[:middle] + b"\xff\xd3" + whole[middle:],
        whole,
    ]


class Substituting(Photos):
    def __init__(self, strict_afterwards=False):
        self.paths, self.strict_afterwards = damaged_files(), strict_afterwards

    def __getitem__(self, index):
        was_lenient = ImageFile.LOAD_TRUNCATED_IMAGES
        try:
            image, error = Image.open(io.BytesIO(self.paths[index])).convert("RGB"), ""
        except OSError as raised:
            image, error = picture(200, 300), re.sub("0x[0-9a-f]+", "", str(raised))
        ImageFile.LOAD_TRUNCATED_IMAGES = was_lenient and not self.strict_afterwards
        views = PIPELINE(image.copy()), v1.functional.to_tensor(image.crop((0, 0, 64, 48)))
        ImageFile.LOAD_TRUNCATED_IMAGES = was_lenient
        return *views, error


def errors_in(batches):
    return [error for batch in batches for error in batch[3][1:]]


def test_a_damaged_file_raises_at_convert(as_stock):
    errors = errors_in(as_stock(Substituting))
    assert [bool(error) for error in errors] == [True] * 5 + [False] * 3


def test_pillow_decodes_a_file_once_after_the_kernel_has_left_it(monkeypatch):
    damaged = damaged_files()[5]
    expected = Image.open(io.BytesIO(damaged)).convert("RGB").tobytes()
    opened = []
    stock = decode._open
    monkeypatch.setattr(decode, "_open", lambda data: opened.append(data) or stock(data))
    loader = DataLoader([damaged], None, collate_fn=lambda data: Image.open(io.BytesIO(data)).convert("RGB").tobytes())
    assert list(Prefetcher(loader)) == [expected]
    assert opened.count(damaged) <= 1


@pytest.mark.parametrize("strict_afterwards", [False, True])
def test_a_damaged_file_with_load_truncated_images(as_stock, strict_afterwards):
    def lenient(_):
        ImageFile.LOAD_TRUNCATED_IMAGES = True

    assert not any(errors_in(as_stock(lambda: Substituting(strict_afterwards), worker_init_fn=lenient)))


@pytest.mark.parametrize("order", ["convert first", "convert last", "grey"])
def test_every_format_under_the_name_jpg(tmp_path, as_stock, order):
    image = picture(90, 120)
    files = [encode(image.convert(mode)) for mode in ("L", "CMYK")]
    files += [encode(image, **options) for options in ({"progressive": True}, {"keep_rgb": True})]
    files += [encode(image, subsampling=number) for number in range(3)]
    files += [encode(image.convert(mode), "PNG") for mode in ("RGB", "RGBA", "P", "LA", "1")]
    files += [encode(image, kind) for kind in ("WEBP", "BMP", "GIF", "TIFF")]
    (tmp_path / "mixed/all").mkdir(parents=True)
    for number, data in enumerate(files):
        (tmp_path / f"mixed/all/{number:02}.jpg").write_bytes(data)

    class Mixed(datasets.ImageFolder):
        def __getitem__(self, index):
            opened = Image.open(self.samples[index][0])
            if order == "convert last":
                opened = opened.crop((3, 4, 110, 80)).resize((80, 70))
            return PIPELINE((opened.convert("L") if order == "grey" else opened).convert("RGB")), index

    as_stock(lambda: Mixed(tmp_path / "mixed"))


@pytest.mark.parametrize("workers", [0, 2])
def test_images_that_reach_the_step_are_ordinary(folder, workers):
    class Views(Photos):
        def __getitem__(self, index):
            image = self.open(index)
            return [image, image.crop((1, 2, 40, 30)), image.resize((9, 9)), ImageOps.mirror(image)]

    class Looks(Model):
        def loss(self, batch, stage):
            self.seen[stage].append([[sorted(vars(image)), facts(image)] for sample in batch for image in sample])
            return self.layer.weight.sum()

    loader = DataLoader(Views(folder), 4, num_workers=workers, collate_fn=list)
    assert fit(loader, [PrefetchCallback()], model=Looks) == fit(loader, [], model=Looks)


def library_functions():
    registry = v2.functional._utils._KERNEL_REGISTRY
    classes = (Image.Image, ImageFile.ImageFile, JpegImageFile, v1.Compose, v1.ToTensor, v1.Normalize)
    holders = [vars(holder) for holder in (Image, ImageFile, v1.functional, *classes)]
    holders += [registry[v2.functional.to_dtype], registry[v2.functional.normalize]]
    holders += [vars(kind) for kind in (BaseProcess, *torch_fetchers())]
    return [
        {name: id(value) for name, value in holder.items() if callable(value) or hasattr(value, "__get__")}
        for holder in holders
    ]


def torch_fetchers():
    return torch.utils.data._utils.fetch._MapDatasetFetcher, torch.utils.data._utils.fetch._IterableDatasetFetcher


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.usefixtures("no_earlier_loaders")
def test_the_libraries_have_their_own_functions_afterwards_and_with_workers_in_the_step(folder, workers, fails):
    def by_pillow():
        return facts(v1.functional.to_tensor(Image.open(folder / "cat/0.jpg").convert("RGB").resize((70, 70))))

    def step(*_):
        assert by_pillow() == pixels
        assert library_functions() == before or not workers
        if fails:
            raise KeyError("on purpose")

    pixels, before = by_pillow(), library_functions()
    running = trainer(callbacks=[PrefetchCallback(), LambdaCallback(on_train_batch_start=step)])
    try:
        running.fit(Model(), DataLoader(Photos(folder), 4, num_workers=workers))
    except KeyError:
        assert fails
    assert library_functions() == before


@pytest.mark.slow
def test_a_spawned_persistent_worker(folder, capsys):
    def make():
        options = {"persistent_workers": True, "multiprocessing_context": "spawn", "worker_init_fn": set_label}
        return DataLoader(datasets.ImageFolder(folder, PIPELINE), 4, True, num_workers=1, **options)

    loader = make()
    assert fit(loader, [PrefetchCallback()]) == fit(make(), [])
    assert "decode (24)" in capsys.readouterr().out
    assert loader.worker_init_fn is set_label
    assert loader.collate_fn is torch.utils.data.default_collate
    assert type(loader.dataset) is datasets.ImageFolder


def report_of(loader, capsys):
    trainer(callbacks=[PrefetchCallback()]).fit(Model(), loader)
    return capsys.readouterr().out


def test_the_report_counts_what_ran(folder, capsys):
    text = report_of(DataLoader(Photos(folder), 4, num_workers=2), capsys)
    assert re.search(
        r"faster: decode \(24\), crop \(24\), resize \(24\), flip \(\d+\), conversion to floats \(24\)", text
    )


def test_the_report_on_a_pipeline_that_gets_tensors(folder, capsys):
    class Tensors(Photos):
        def open(self, index):
            return torch.zeros(3, 70, 70, dtype=torch.uint8)

    steps = v2.Compose([v2.RandomResizedCrop(64), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    text = report_of(DataLoader(Tensors(folder, steps), 4, num_workers=2), capsys)
    assert "ran faster" not in text
    assert "native kernel" not in text


@pytest.mark.slow
@pytest.mark.parametrize("converts", [True, False])
def test_the_report_on_albumentations(folder, capsys, converts):
    import albumentations as a

    class Arrays(Photos):
        def __getitem__(self, index):
            pixels = np.asarray(self.open(index) if converts else Image.open(self.paths[index]))
            return [steps(image=pixels)["image"].transpose(2, 0, 1)]

    steps = a.Compose([a.RandomResizedCrop((64, 64)), a.Normalize()])
    text = report_of(DataLoader(Arrays(folder), 4, num_workers=2), capsys)
    assert "training was" in text and "ran faster" not in text


def test_the_report_on_workers_that_were_started_before_the_fit(folder, capsys):
    loader = DataLoader(Photos(folder), 4, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert "ran faster: the loader's persistent workers were already running" in report_of(loader, capsys)


def test_persistent_workers_report_to_a_second_fit(folder, capsys):
    loader = DataLoader(Photos(folder), 4, num_workers=1, persistent_workers=True)
    assert ["decode (24)" in report_of(loader, capsys) for _ in range(2)] == [True, True]


def test_the_advice_for_a_wrapper_fits_the_loader_inside(folder):
    stats = StageStats(steps=20, epochs=2, seconds=2, wait_seconds=1)
    loader = timms_loader(folder)
    assert "diagnose.profile" in advice(stats, loading_of(loader))
    loader.loader.num_workers = 1
    assert advice(stats, loading_of(loader)) == "raise num_workers from 1 to 2"


def test_profile_takes_a_data_loader_or_a_wrapper_of_one(folder):
    quick = {"workers": [0, 1], "seconds": 0.02, "progress": False}
    result = diagnose.profile(DataLoader(TensorDataset(torch.arange(64)), 8), **quick)
    assert [(trial.worker_type, trial.num_workers) for trial in result.trials] == [("inline", 0), ("process", 1)]
    assert re.search(r"Best: num_workers=[01]$", str(result))
    assert "native kernel" in str(diagnose.profile(timms_loader(folder), **quick))
    with pytest.raises(TypeError, match="needs a DataModule, a DataLoader or a Loader"):
        diagnose.profile(Path("photos"))
