"""Unpack and normalise each NIfTI scan once, and cut a random patch from that. It needs `pip install nibabel`.

For HDF5, pass the file's path and the dataset's name, and open the file inside the function.
"""

from pathlib import Path

import lightning as L
import nibabel
import torch
from torch.utils.data import DataLoader

import lit_prefetch


@lit_prefetch.cached
def load_volume(path):
    volume = torch.from_numpy(nibabel.load(path).get_fdata(dtype="float32"))
    return (volume - volume.mean()) / volume.std()


class Scans(torch.utils.data.Dataset):
    def __init__(self):
        self.paths = sorted(Path("scans").glob("*/*.nii.gz"))
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        volume = load_volume(path)
        x, y, z = (torch.randint(side - 63, ()) for side in volume.shape)
        return volume[None, x : x + 64, y : y + 64, z : z + 64], self.classes.index(path.parent.name)


class Model(L.LightningModule):
    def __init__(self, num_classes):
        super().__init__()
        self.layer = torch.nn.Conv3d(1, num_classes, 8, stride=8)

    def training_step(self, batch):
        inputs, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(inputs).flatten(2).mean(2), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    train = Scans()
    trainer = L.Trainer(max_epochs=10, callbacks=[lit_prefetch.PrefetchCallback(cache="auto")])
    trainer.fit(Model(len(train.classes)), DataLoader(train, 4, shuffle=True, num_workers=2))
