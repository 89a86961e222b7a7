"""Keep your own dataset, so that one torchvision v2 call moves the image and its mask together.

Boxes work in the same way, with a `collate_fn` that returns `tuple(zip(*samples))`.
"""

from pathlib import Path

import lightning as L
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.models.segmentation import lraspp_mobilenet_v3_large
from torchvision.transforms import v2

from lit_prefetch import PrefetchDataModule
from lit_prefetch.images import Normalize


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.paths = sorted(Path("images").glob("*.jpg"))
        self.augment = v2.Compose([v2.RandomResizedCrop(256), v2.RandomHorizontalFlip(), v2.ToImage()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        mask = tv_tensors.Mask(Image.open(f"masks/{path.stem}.png"))
        image, mask = self.augment(Image.open(path).convert("RGB"), mask)
        return {"image": image, "mask": mask[0].long()}


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = lraspp_mobilenet_v3_large(num_classes=21, weights_backbone=None)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch["image"])["out"], batch["mask"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    data = PrefetchDataModule(Pairs(), batch_size=16, device_transform=Normalize(key="image"))
    L.Trainer(max_epochs=10).fit(Segmenter(), data)
