"""Images that travel as bytes and become floats on the GPU have stock's values, types and strides in the step."""

import lightning as L
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader
from torchvision import transforms as t
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from tests.gpu.common import Watcher, each, photos, trainer

folder, norm = photos(count=18), ((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
plain = t.Compose([t.RandomResizedCrop(64), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(*norm)])
newer = v2.Compose([v2.RandomResizedCrop(64), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*norm)])
erased = t.Compose([plain, t.RandomErasing(0.3)])


def described(batch):
    found = []
    apply_to_collection(
        batch, torch.Tensor, lambda x: found.append((type(x), x.dtype, x.device, x.stride(), x.clone()))
    )
    return found


class Edits(Watcher):
    def on_train_batch_end(self, _, batch, __):
        batch[0].zero_()


class Before(Watcher):
    def on_before_batch_transfer(self, batch, _):
        assert batch[0].is_cpu
        return batch[0].flip(3), batch[1]


class Moves(Watcher):
    def transfer_batch_to_device(self, batch, device, _):
        return batch[0].to(device, memory_format=torch.channels_last), batch[1]


def same(transform=plain, kind=Watcher, precision="32-true", cache=None, **options):
    def fit(*callbacks):
        L.seed_everything(0, workers=True, verbose=False)
        loader = DataLoader(ImageFolder(folder, transform), 4, True, **options)
        trainer(*callbacks, max_epochs=2, precision=precision).fit(model := kind(described), loader)
        return [
            part for batch in (*model.seen, *map(described, loader)) for part in batch
        ]  # With a pass after the fit.

    pairs = zip(fit(), fit(PrefetchCallback(report=False, cache=cache)), strict=True)
    return next((f"{a[:4]} became {b[:4]}" for a, b in pairs if a[:4] != b[:4] or not torch.equal(a[4], b[4])), None)


def same_in_the_datamodule(**options):
    def fit(**options):
        data = PrefetchDataModule(ImageFolder(folder, erased), batch_size=4, seed=0, report=False, **options)
        trainer(max_epochs=2).fit(model := Watcher(lambda batch: batch[0].clone()), data)
        return torch.cat(model.seen)

    return not torch.equal(fit(**options), fit(num_workers=0, fuse=False, transfer=False)) and "other bytes"


pinned = {"num_workers": 2, "pin_memory": True}
each(
    {
        "no workers": same,
        "no workers, pinned, erased": lambda: same(erased, pin_memory=True),
        "workers, not pinned": lambda: same(erased, num_workers=2),
        "persistent workers": lambda: same(**pinned, persistent_workers=True),
        "cache": lambda: same(cache="auto", **pinned),
        "cache, no workers": lambda: same(cache="auto"),
        "v2": lambda: same(newer),
        "v2 in workers": lambda: same(newer, **pinned),
        "views in a dict": lambda: same(lambda image: {"views": [plain(image), erased(image)], "name": "x"}, **pinned),
        **{p: lambda p=p: same(precision=p) for p in ("16-mixed", "16-true", "bf16-true", "64-true")},
        "DataModule": lambda: same_in_the_datamodule(cache="auto"),
        "DataModule on threads": lambda: same_in_the_datamodule(num_workers=2, worker_type="thread"),
        "a step that edits": lambda: same(kind=Edits),
        "on_before_batch_transfer": lambda: same(kind=Before, **pinned),
        "transfer_batch_to_device": lambda: same(kind=Moves),
    }
)
