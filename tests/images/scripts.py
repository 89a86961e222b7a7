"""Datasets and collation as people write them. Spawned workers import this module, so it imports little."""

import io
import random

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch.utils.data import Dataset, default_collate
from torchvision import transforms as v1

SMALL = v1.Resize((20, 24))
FLOATS = v1.Compose([v1.ToTensor(), v1.Normalize([0.4, 0.5, 0.6], [0.3, 0.2, 0.1])])
CLASSIC = v1.Compose([v1.RandomResizedCrop((20, 24)), v1.RandomHorizontalFlip(), FLOATS])


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def opened_upright(data):
    """As Hugging Face's `datasets` does."""
    image = Image.open(io.BytesIO(data))
    image.load()
    return ImageOps.exif_transpose(image).convert("RGB")


def opened_and_edited(data):
    image = Image.open(io.BytesIO(data))
    pixels = image.load()
    pixels[0, 0] = pixels[image.width - 1, 0]
    return image.convert("RGB")


class Files(Dataset):
    def __init__(self, files, transform=CLASSIC, open_file=opened):
        self.files, self.transform, self.open_file = files, transform, open_file

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(self.open_file(self.files[index])), index


class Forgiving(Files):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)[0], ""
        except Exception as error:
            return torch.zeros(3, 20, 24), f"{type(error).__name__}: {str(error)[:20]}"


class Remembering(Files):
    """It keeps its tensors, and edits some of them later."""

    def __init__(self, files):
        super().__init__(files)
        self.kept = {}

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = super().__getitem__(index)[0]
        elif index % 2:
            self.kept[index][0].mul_(2)
        return self.kept[index], index


class WithMaskAndText(Files):
    def __getitem__(self, index):
        mask = Image.new("L", (50, 40), index).resize((24, 20), Image.Resampling.NEAREST)
        image, _ = super().__getitem__(index)
        return {"image": image, "mask": torch.from_numpy(np.array(mask)), "text": f"photo {index}"}


def drawn_on_after_a_flip(image):
    earlier = ImageOps.mirror(image)
    ImageDraw.Draw(image).line((0, 0, 30, 30), "red")
    return Image.blend(earlier, image, 0.3)


def table_changed_afterwards(image):
    table = list(range(256)) * 3
    result = image.point(table)
    table.reverse()
    return result


def noisy_table(image):
    return image.point(lambda value: value + random.random() * 9)


def through_numpy(image):
    return Image.fromarray(np.array(image)[::-1])


def stacking(samples):
    images = torch.stack([image for image, _ in samples])
    return {"pixel_values": images.to(memory_format=torch.contiguous_format).float(), "count": len(samples)}


def mixing(samples):
    images, labels = default_collate(samples)
    return images.lerp(images.flip(0), 0.3), labels


def tagging(samples):
    images, labels = default_collate(samples)
    images.tag = "kept"
    return images, labels


class Box:
    def __init__(self, samples):
        self.images, _ = default_collate(samples)
