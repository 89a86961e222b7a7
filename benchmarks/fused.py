"""Unchanged image scripts: a data-bound `Trainer.fit` on a stock loader, with and without the callback."""

import os
import zlib

import numpy as np
import torch
from lightning.pytorch import seed_everything
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms as t
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.fit import Steps, timed_fit
from lit_prefetch import PrefetchCallback, datasets
from lit_prefetch._utils.nesting import leaves

STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
FLOATS = [t.ToTensor(), t.Normalize(*STATISTICS)]
CLASSIC = t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), *FLOATS])
VALIDATION = t.Compose([t.Resize(256), t.CenterCrop(224), *FLOATS])
BATCH = 64
WORKERS = {"num_workers": 2, "persistent_workers": True}


class Photos:
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.glob("*/*")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), 0


class PhonePhotos(Photos):
    def __getitem__(self, index):
        return self.transform(ImageOps.exif_transpose(Image.open(self.paths[index])).convert("RGB")), 0


class OpenCvPhotos(Photos):
    def __getitem__(self, index):
        import cv2

        pixels = cv2.cvtColor(cv2.imread(str(self.paths[index])), cv2.COLOR_BGR2RGB)
        return self.transform(image=pixels)["image"], 0


class PhotosWithMasks(Photos):
    def __getitem__(self, index):
        path = self.paths[index]
        mask = tv_tensors.Mask(Image.open(path.parents[2] / "masks/all" / f"{path.stem}.png"))
        return self.transform(Image.open(path).convert("RGB"), mask)


class PhotosWithBoxes(Photos):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        boxes = tv_tensors.BoundingBoxes([[5, 5, 40, 30]], format="XYXY", canvas_size=(image.height, image.width))
        return self.transform(image, {"boxes": boxes, "labels": torch.tensor([1])})


class SmallArrays:
    """As torchvision's CIFAR10 is."""

    def __init__(self):
        self.data = np.random.default_rng(0).integers(0, 256, (12_800, 32, 32, 3), np.uint8)
        self.transform = t.Compose([t.RandomCrop(32, 4), t.RandomHorizontalFlip(), *FLOATS])

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index])), 0


def _loader(dataset):
    return DataLoader(dataset, BATCH, True, **WORKERS)


def _reference_recipe(root):
    bilinear = t.InterpolationMode.BILINEAR
    augment = [t.RandomResizedCrop(176), t.RandomHorizontalFlip(), t.TrivialAugmentWide(interpolation=bilinear)]
    floats = [t.PILToTensor(), t.ConvertImageDtype(torch.float32), t.Normalize(*STATISTICS)]
    return _loader(ImageFolder(root, t.Compose([*augment, *floats, t.RandomErasing(0.1)])))


def _timm(root):
    from timm.data import ImageDataset, create_loader

    augment = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "interpolation": "bicubic"}
    return create_loader(ImageDataset(str(root)), 224, BATCH, True, device=torch.device("cpu"), **augment, **WORKERS)


def _simclr(root):
    from lightly.transforms import SimCLRTransform

    return _loader(ImageFolder(root, SimCLRTransform()))


def _albumentations(root):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)
    steps = [a.RandomResizedCrop((224, 224)), a.HorizontalFlip(), a.Normalize(), a.ToTensorV2()]
    return _loader(OpenCvPhotos(root, a.Compose(steps, seed=0)))


def _tensor_steps(root):
    steps = [v2.ToImage(), v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    return _loader(ImageFolder(root, v2.Compose([*steps, v2.Normalize(*STATISTICS)])))


def _segmentation(root):
    steps = [v2.RandomResizedCrop(256), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return _loader(PhotosWithMasks(root, v2.Compose([*steps, v2.Normalize(*STATISTICS)])))


def _as_lists(samples):
    return tuple(zip(*samples, strict=True))


def _detection(root):
    steps = [v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    return DataLoader(PhotosWithBoxes(root, v2.Compose(steps)), 8, True, collate_fn=_as_lists, **WORKERS)


def _hugging_face(root):
    from datasets import Dataset
    from datasets import Image as ImageColumn

    table = Dataset.from_dict({"image": sorted(map(str, root.glob("*/*")))}).cast_column("image", ImageColumn())
    table.set_transform(lambda rows: {"image": [CLASSIC(image.convert("RGB")) for image in rows["image"]]})
    return _loader(table)


def _web_dataset(root):
    import webdataset

    shards = [str(root.with_suffix(".tar"))] * WORKERS["num_workers"]
    samples = webdataset.WebDataset(shards, shardshuffle=False).decode("pil").to_tuple("jpg").map_tuple(CLASSIC)
    return webdataset.WebLoader(samples.batched(BATCH, partial=False), batch_size=None, **WORKERS)


# Each makes its loader from the folder of photos.
SCRIPTS = {
    "own_dataset": lambda root: _loader(Photos(root, CLASSIC)),
    "own_validation": lambda root: _loader(Photos(root, VALIDATION)),
    "reference_recipe": _reference_recipe,
    "timm": _timm,
    "simclr": _simclr,
    "classic": lambda root: _loader(ImageFolder(root, CLASSIC)),
    "our_dataset": lambda root: _loader(datasets.ImageFolder(root, CLASSIC)),
    "small_arrays": lambda root: _loader(SmallArrays()),
    "albumentations": _albumentations,
    "tensor_steps": _tensor_steps,
    "hugging_face_images": _hugging_face,
    "phone_photos": lambda root: DataLoader(PhonePhotos(root.with_name("phone"), CLASSIC), 8, True, **WORKERS),
    "web_dataset": _web_dataset,
    "png": lambda root: _loader(Photos(root.with_name("png"), CLASSIC)),
    "segmentation": _segmentation,
    "detection": _detection,
}
# Our dataset is fused under any loader, so it is compared with torchvision's.
STOCK_SCRIPTS = SCRIPTS | {"our_dataset": SCRIPTS["classic"]}


class Model(Steps):
    def __init__(self, checks):
        super().__init__(int)
        self.checks, self.sums = checks, []

    def training_step(self, batch):
        tensors = leaves(batch)
        if self.checks:
            self.sums.append([(x.dtype, x.stride(), zlib.crc32(x.numpy().tobytes())) for x in tensors])
        return self.layer(tensors[0][..., 0, 0, :4]).sum()


def _callbacks(side):
    return [] if side == "stock" else [PrefetchCallback(report=False, cache="auto" if side == "cached" else None)]


def _run(name, work, callbacks, checks=False, **options):
    seed_everything(0, workers=True, verbose=False)
    loader = (SCRIPTS if callbacks else STOCK_SCRIPTS)[name](work / "photos")
    model = Model(checks)
    return timed_fit(model, loader, callbacks=callbacks, **options), model.sums


def _first_batches(name, work, callbacks):
    return _run(name, work, callbacks, True, limit_train_batches=3)[1]


def measure(name, work, side):
    """`side` is "stock", "ours" or "cached"."""
    torch.set_num_threads(1)
    stock = _first_batches(name, work, [])
    assert stock and stock == _first_batches(name, work, _callbacks("ours" if side == "stock" else side))
    callbacks = _callbacks(side)
    rates, _ = _run(name, work, callbacks, epochs=3)
    if side == "cached":
        assert stock == _first_batches(name, work, callbacks), "the batches from a full cache differ"
    return rates
