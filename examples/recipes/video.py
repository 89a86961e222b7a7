"""Decode each short video once, at the size that training needs, and cut a random clip of 16 frames from that.

A second of video takes 1.5 MB. It needs `pip install av`.
"""

from pathlib import Path

import av
import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader

import lit_prefetch


@lit_prefetch.cached
def read_frames(path):
    with av.open(str(path)) as video:
        return np.stack([frame.to_ndarray(width=160, height=128, format="rgb24") for frame in video.decode(video=0)])


class Clips(torch.utils.data.Dataset):
    def __init__(self):
        self.paths = sorted(Path("videos").glob("*/*.mp4"))
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        frames = read_frames(path)
        start = torch.randint(len(frames) - 15, ())
        left = torch.randint(160 - 111, ())
        clip = torch.from_numpy(frames[start : start + 16, 8:120, left : left + 112])
        return clip.permute(3, 0, 1, 2), self.classes.index(path.parent.name)


class Model(L.LightningModule):
    def __init__(self, num_classes):
        super().__init__()
        self.layer = torch.nn.Conv3d(3, num_classes, 8, stride=8)

    def training_step(self, batch):
        inputs, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(inputs / 255).flatten(2).mean(2), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    train = Clips()
    trainer = L.Trainer(max_epochs=10, callbacks=[lit_prefetch.PrefetchCallback(cache="auto")])
    trainer.fit(Model(len(train.classes)), DataLoader(train, 8, shuffle=True, num_workers=2))
