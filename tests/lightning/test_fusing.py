"""An unchanged script under the callback: stock's batches and weights, bit for bit."""

import os
import re

import numpy as np
import pytest
import timm.data
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning_utilities.core.imports import RequirementCache
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from lit_prefetch._utils.nesting import leaves
from lit_prefetch.datasets import ImageFolder
from tests.helpers import Recorder, nothing_left, trainer
from tests.images.test_fuse import classic as of_any_size
from tests.images.test_fuse import facts


def classic(t):
    """Large enough to travel as bytes."""
    return of_any_size(t, 64)


class Model(Recorder):
    def loss(self, batch, stage):
        self.seen[stage].append(facts(batch))
        return self.layer(leaves(batch)[0].mean((2, 3)).to(self.dtype)).square().mean()


class SeesHostBatches(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 2, batch[1]]


class Own:
    def __init__(self, root, transform):
        self.paths, self.transform, self.calls = sorted(root.glob("*/*")), transform, 0

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.calls += 1
        assert isinstance(self.transform, v1.Compose)
        return self.transform(Image.open(self.paths[index])), self.calls


def folder_of(root, transform=None):
    return datasets.ImageFolder(root, transform or classic(v1))


def fixed():
    return v1.Compose([v1.Resize(70), v1.CenterCrop(64), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)])


def mark_worker(_):
    assert isinstance(get_worker_info().dataset, datasets.ImageFolder)
    get_worker_info().dataset.target_transform = float


def edit(change):
    return [LambdaCallback(on_train_epoch_end=lambda t, _: change(t.train_dataloader.dataset))]


def shrink(data):
    data.transform.transforms[0].size = (9, 9)


class Streamed(IterableDataset):
    """It keeps its pipeline in no attribute, and has images in a buffer from one batch to the next."""

    def __init__(self, root):
        self.paths = sorted(root.glob("*/*"))

    def __iter__(self):
        info, pipeline, held = get_worker_info(), fixed(), []
        for path in self.paths[info.id :: info.num_workers] if info else self.paths:
            held.append(Image.open(path).convert("RGB"))
            if len(held) > 2:
                yield pipeline(held.pop(0)), 0
        yield from ((pipeline(image), 0) for image in held)


def timm_dataset(root, **options):
    return timm.data.ImageDataset(str(root), transform=timm.data.create_transform(64, **options))


def simclr(root):
    from lightly.transforms import SimCLRTransform

    return folder_of(root, SimCLRTransform(64))


class Albumented(Own):
    """Some of its images are edited after they became floats."""

    def __init__(self, root, edited):
        import albumentations as a

        super().__init__(root, a.Compose([a.Resize(64, 72), a.Normalize()]))
        self.edited = edited

    def __getitem__(self, index):
        image = self.transform(image=np.array(Image.open(self.paths[index])))["image"]
        if index in self.edited:
            image[5, 7, 1] += 1
        return torch.from_numpy(image).permute(2, 0, 1), 0


WORKERS, KEPT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}
AUGMENTED = {"is_training": True, "auto_augment": "rand-m9", "re_prob": 1.0, "interpolation": "random"}
# The dataset, DataLoader's options, the trainer's, and how the fused images must have travelled.
SCRIPTS = {
    "v1": (folder_of, WORKERS, {}, "bytes"),
    "v2": (lambda root: folder_of(root, classic(v2)), KEPT, {}, "bytes"),
    "no_workers": (lambda root: folder_of(root, fixed()), {}, {}, "floats"),
    "channels_last": (
        lambda root: folder_of(root, v2.Compose([v2.Resize((64, 64)), *classic(v2).transforms[2:]])),
        {},
        {},
        "floats",
    ),
    "forkserver": (folder_of, {**KEPT, "num_workers": 1, "multiprocessing_context": "forkserver"}, {}, "bytes"),
    "nested": (
        lambda root: ConcatDataset([Subset(folder_of(root), [3, 1, 9]), folder_of(root, classic(v2))]),
        {**KEPT, "shuffle": False},
        {},
        "bytes",
    ),
    "timm": (lambda root: timm_dataset(root, **AUGMENTED), KEPT, {}, "floats"),
    "timm_eval": (timm_dataset, WORKERS, {}, "bytes"),
    "simclr": (simclr, KEPT, {}, "bytes"),
    "own": (lambda root: Own(root, classic(v1)), KEPT, {}, "bytes"),
    "own_inline": (lambda root: Own(root, fixed()), {}, {}, "floats"),
    "stream": (Streamed, {**WORKERS, "shuffle": False}, {}, "bytes"),
    "stream_inline": (Streamed, {"shuffle": False}, {}, "floats"),
    "built_in": (lambda root: ImageFolder(root, classic(v1)), WORKERS, {}, "bytes"),
    "collate_fn": (folder_of, {**WORKERS, "collate_fn": lambda b: [torch.stack([x + 1 for x, _ in b])]}, {}, "floats"),
    "init": (folder_of, {**WORKERS, "worker_init_fn": mark_worker}, {}, "bytes"),
    "hook": (folder_of, WORKERS, {"model": SeesHostBatches}, "bytes"),
    "bf16": (lambda root: folder_of(root, fixed()), WORKERS, {"precision": "bf16-mixed"}, "bytes"),
    "edited": (folder_of, WORKERS, {"callbacks": edit(shrink)}, "bytes"),
    "edited_kept": (folder_of, KEPT, {"callbacks": edit(shrink)}, "bytes"),
    "swapped": (folder_of, WORKERS, {"callbacks": edit(lambda data: setattr(data, "transform", fixed()))}, "bytes"),
    "reloaded": (folder_of, KEPT, {"reload_dataloaders_every_n_epochs": 1}, "bytes"),
}


def fit(data, ours, *, model=Model, callbacks=(), checkpoint=None, **options):
    seed_everything(3, workers=True)
    model = model()
    with nothing_left():
        trainer(callbacks=[*callbacks, *ours], **options).fit(model, data, ckpt_path=checkpoint)
    return model.seen, model.weights(), torch.rand(()).item()


@pytest.fixture
def sent_as_bytes(caplog):
    """Returns how many float images the latest fits have sent as bytes."""
    caplog.set_level("DEBUG", "lit_prefetch")

    def read():
        counts = re.findall(r"(\d+) float images were sent as bytes", caplog.text)
        caplog.clear()
        return sum(map(int, counts))

    return read


@pytest.fixture
def fused(capsys, sent_as_bytes):
    """Whether the latest fits fused images and sent them as bytes or as floats, or fused none."""

    def read():
        text = capsys.readouterr().out
        if "ran faster: decode (" not in text:
            return "nothing"
        return "bytes" if sent_as_bytes() else "floats"

    return read


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.usefixtures("forked")
def test_batches_and_weights_are_stocks(folder, name, fused):
    make, loading, options, expected = SCRIPTS[name]
    loading = {"shuffle": True, **loading}
    stock = fit(DataLoader(make(folder), 4, **loading), [], **options)
    loader = DataLoader(data := make(folder), 4, **loading)
    before = dict(vars(data))
    assert fit(loader, [PrefetchCallback()], **options) == stock
    assert fused() == expected
    changed = [key for key, value in vars(data).items() if value is not before[key]]
    assert loader.dataset is data and changed == {"swapped": ["transform"], "own_inline": ["calls"]}.get(name, [])


@pytest.mark.slow
@pytest.mark.parametrize(("edited", "packed"), [((), 24), ((0, 5), 20), (range(12), 0)])
@pytest.mark.usefixtures("forked", "no_earlier_loaders")
def test_the_floats_of_albumentations_travel_as_bytes(folder, sent_as_bytes, edited, packed):
    loader = DataLoader(Albumented(folder, edited), 4, **WORKERS)
    assert fit(loader, [PrefetchCallback()]) == fit(loader, [])
    assert sent_as_bytes() == packed


def timms_loader(root, **options):
    dataset = timm.data.ImageDataset(str(root))
    return timm.data.create_loader(dataset, (3, 64, 64), 4, True, num_workers=2, device=torch.device("cpu"), **options)


class Generated:
    def __init__(self, root):
        self.root = root

    def __iter__(self):
        return ([fixed()(Image.open(path))[None]] for path in sorted(self.root.glob("*/*")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (timms_loader, "floats"),
        (lambda root: timms_loader(root, use_multi_epochs_loader=True, use_prefetcher=False), "bytes"),
        (lambda root: StatefulDataLoader(folder_of(root), 4, True, **WORKERS), "bytes"),
        (lambda root: StatefulDataLoader(Streamed(root), 4, **KEPT), "bytes"),
        (lambda root: StatefulDataLoader(folder_of(root, fixed()), 4), "floats"),
        (Generated, "floats"),
    ],
)
@pytest.mark.usefixtures("forked")
def test_wrapper_loaders(folder, fused, make, expected):
    def run(ours):
        seed_everything(1)
        model = Model()
        trainer(callbacks=ours).fit(model, make(folder))
        return model.seen

    assert run([PrefetchCallback()]) == run([])
    assert fused() == expected


def test_the_environment_variable(folder, fused):
    stock = fit(DataLoader(Own(folder, classic(v1)), 4, **WORKERS), [])
    os.environ["LIT_PREFETCH"] = "1"
    assert fit(DataLoader(Own(folder, classic(v1)), 4, **WORKERS), []) == stock
    assert fused() == "bytes"


def wrapped_or_not(image):
    return torch.full((3, 2, 2), float(hasattr(Image.Image.resize, "__wrapped__")))


@pytest.mark.parametrize("kind", [datasets.ImageFolder, ImageFolder])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.usefixtures("no_earlier_loaders")
def test_fuse_false_wraps_nothing(folder, kind, workers, capsys):
    def seen(fuse):
        data = kind(folder, wrapped_or_not)
        by_callback = fit(DataLoader(data, 12, num_workers=workers), [PrefetchCallback(fuse=fuse)], max_epochs=1)
        by_module = fit(PrefetchDataModule(data, batch_size=12, num_workers=workers, fuse=fuse), [], max_epochs=1)
        return [run[0]["train"][0][1] for run in (by_callback, by_module)]

    assert seen(False) == [facts(torch.zeros(12, 3, 2, 2))] * 2
    assert capsys.readouterr().out.count("No image operation ran faster: fuse=False turns it off.") == 2
    assert seen(True) == [facts(torch.ones(12, 3, 2, 2))] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (lambda root: Subset(folder_of(root), range(9)), {"num_workers": 0}, "floats"),
        (lambda root: Subset(folder_of(root), range(9)), {"num_workers": 2}, "bytes"),
        (folder_of, {"num_workers": 2, "worker_type": "thread"}, "floats"),
        (Streamed, {"num_workers": 2}, "bytes"),
    ],
)
def test_the_datamodule_fuses_too(folder, fused, make, options, expected):
    def data(fuse):
        return PrefetchDataModule(make(folder), batch_size=4, fuse=fuse, **options)

    assert fit(data(False), []) == fit(data(True), [])
    assert fused() == expected


def test_whoever_else_reads_the_persistent_workers_gets_floats(folder):
    def run(ours):
        loader, peeks = DataLoader(folder_of(folder, fixed()), 4, **KEPT), []
        peek = LambdaCallback(
            on_train_epoch_end=lambda t, _: peeks.extend(facts(next(iter(x))) for x in (loader, t.train_dataloader))
        )
        return fit(loader, ours, callbacks=[peek]), peeks

    assert run([PrefetchCallback()]) == run([])


def test_a_resumed_run(folder, tmp_path_factory):
    def run(ours):
        saver = ModelCheckpoint(tmp_path_factory.mktemp("checkpoints"))
        fit(
            DataLoader(folder_of(folder), 4, True, **KEPT),
            ours,
            max_epochs=1,
            callbacks=[saver],
            enable_checkpointing=True,
        )
        return fit(DataLoader(folder_of(folder), 4, True, **KEPT), ours, checkpoint=saver.best_model_path, max_epochs=3)

    # An older Lightning starts a resumed loader twice, and so draws another shuffle. Under the callback it does not.
    starts_once = RequirementCache("lightning>=2.5.3")
    unfused = [] if starts_once else [PrefetchCallback(fuse=False)]
    assert run([PrefetchCallback()]) == run(unfused)


def test_a_damaged_file_gives_stocks_error_or_timms_way_round(folder):
    (folder / "cat/2.jpg").write_bytes((folder / "cat/2.jpg").read_bytes()[:-300])
    with pytest.raises(OSError, match="truncated"):
        fit(DataLoader(folder_of(folder), 4), [PrefetchCallback()])
    data = timm.data.ImageDataset(str(folder), transform=timm.data.create_transform(24, **AUGMENTED))
    assert fit(DataLoader(data, 4, **WORKERS), [PrefetchCallback()]) == fit(DataLoader(data, 4, **WORKERS), [])


@pytest.mark.slow
def test_every_real_image(real_data):
    data = datasets.ImageFolder(
        real_data, classic(v1), is_valid_file=lambda p: p.lower().endswith(EXTENSIONS), allow_empty=True
    )
    assert len(data) > 450
    runs = [fit(DataLoader(data, 16, **WORKERS), ours, max_epochs=1) for ours in ([], [PrefetchCallback()])]
    assert runs[0] == runs[1]


EXTENSIONS = (*datasets.folder.IMG_EXTENSIONS, ".gif", ".mpo")
