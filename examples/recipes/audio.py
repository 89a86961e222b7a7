"""Keep each recording's spectrogram in the cache, and draw a random window afresh.

`audio` has a folder of FLAC files for each class, each at least three seconds long at 16 kHz.
It needs `pip install soundfile`.
"""

from pathlib import Path

import lightning as L
import soundfile
import torch
from torch.utils.data import DataLoader

import lit_prefetch


@lit_prefetch.cached
def spectrogram(path):
    samples, _ = soundfile.read(path, dtype="float32", always_2d=True)
    waves = torch.stft(torch.from_numpy(samples).mean(1), 400, 160, window=torch.hann_window(400), return_complex=True)
    return waves.abs().add(1e-6).log()


class Recordings(torch.utils.data.Dataset):
    def __init__(self):
        self.paths = sorted(Path("audio").glob("*/*.flac"))
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        frames = spectrogram(path)
        start = torch.randint(frames.shape[1] - 255, ())
        return frames[:, start : start + 256], self.classes.index(path.parent.name)


class Model(L.LightningModule):
    def __init__(self, num_classes):
        super().__init__()
        self.layer = torch.nn.Conv1d(201, num_classes, 9, stride=8)

    def training_step(self, batch):
        inputs, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(inputs).flatten(2).mean(2), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    train = Recordings()
    trainer = L.Trainer(max_epochs=10, callbacks=[lit_prefetch.PrefetchCallback(cache="auto")])
    trainer.fit(Model(len(train.classes)), DataLoader(train, 32, shuffle=True, num_workers=2))
