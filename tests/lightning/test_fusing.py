"""An unchanged script under the callback: stock's batches and weights, bit for bit."""

import pickle

import pytest
import timm.data
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from lit_prefetch._core.stats import StageStats
from lit_prefetch._lightning.report import advice
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import lookup
from lit_prefetch.images._fusing import conversion, plan
from lit_prefetch.images._kernel import choice
from tests.helpers import Recorder, nothing_left, trainer
from tests.images.test_fuse import PIPELINES, classic, facts


class Model(Recorder):
    def loss(self, batch, stage):
        self.seen[stage].append(facts(batch))
        return self.layer(batch[0].mean((2, 3)).to(self.dtype)).square().mean()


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
    return v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)])


def mark_worker(_):
    assert isinstance(get_worker_info().dataset, datasets.ImageFolder)
    get_worker_info().dataset.target_transform = float


def edit(change):
    return [LambdaCallback(on_train_epoch_end=lambda t, _: change(t.train_dataloader.dataset))]


def shrink(data):
    data.transform.transforms[0].size = (9, 9)


WORKERS, KEPT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}
# The dataset, DataLoader's options, the trainer's, and what must have been fused.
SCRIPTS = {
    "v1": (folder_of, WORKERS, {}, "bytes"),
    "v2": (lambda root: folder_of(root, classic(v2)), KEPT, {}, "bytes"),
    "no_workers": (lambda root: folder_of(root, fixed()), {}, {}, "bytes"),
    "channels_last": (
        lambda root: folder_of(root, v2.Compose([v2.Resize((9, 9)), *classic(v2).transforms[2:]])),
        {},
        {},
        "bytes",
    ),
    "spawn": (folder_of, {**KEPT, "num_workers": 1, "multiprocessing_context": "spawn"}, {}, "bytes"),
    "nested": (lambda r: ConcatDataset([Subset(folder_of(r), [3, 1, 9]), folder_of(r, classic(v2))]), KEPT, {}, "any"),
    "timm": (lambda root: timm.data.ImageDataset(str(root), transform=PIPELINES["timm-train"][0]), KEPT, {}, "any"),
    "timm_eval": (lambda root: timm.data.ImageDataset(str(root), transform=PIPELINES["timm-eval"][0]), {}, {}, "bytes"),
    "own": (lambda root: Own(root, classic(v1)), KEPT, {}, "any"),
    "own_inline": (lambda root: Own(root, fixed()), {}, {}, "any"),
    "built_in": (lambda root: ImageFolder(root, classic(v1)), WORKERS, {}, "bytes"),
    "collate_fn": (folder_of, {**WORKERS, "collate_fn": lambda b: [torch.stack([x + 1 for x, _ in b])]}, {}, "floats"),
    "init": (folder_of, {**WORKERS, "worker_init_fn": mark_worker}, {}, "bytes"),
    "hook": (folder_of, WORKERS, {"model": SeesHostBatches}, "floats"),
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
def spy(monkeypatch, tmp_path):
    """Notes, also from forked workers, that a plan has run; and the batches that came as bytes."""
    run, look_up, sizes = plan.Plan.run, conversion.look_up, []
    monkeypatch.setattr(plan.Plan, "_holds", lambda self: True)  # These two would run a plan on no batch.
    monkeypatch.setattr(plan.Plan, "seconds_saved", lambda self, files: 0.0)
    monkeypatch.setattr(plan.Plan, "run", lambda *args: (tmp_path / "ran").touch() or run(*args))
    monkeypatch.setattr(
        conversion, "look_up", lambda pixels, *more: sizes.append(len(pixels)) or look_up(pixels, *more)
    )
    return lambda: "bytes" if max(sizes, default=0) > 1 else "floats" if (tmp_path / "ran").exists() else "nothing"


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.usefixtures("forked")
def test_batches_and_weights_are_stocks(folder, name, spy):
    make, loading, options, expected = SCRIPTS[name]
    stock = fit(DataLoader(make(folder), 4, True, **loading), [], **options)
    loader = DataLoader(data := make(folder), 4, True, **loading)
    before = dict(vars(data))
    assert fit(loader, [PrefetchCallback()], **options) == stock
    assert spy() == expected or (expected == "any" and spy() != "nothing")
    changed = [key for key, value in vars(data).items() if value is not before[key]]
    assert loader.dataset is data and changed == {"swapped": ["transform"], "own_inline": ["calls"]}.get(name, [])


def test_fuse_false_turns_it_off(folder, spy):
    fit(DataLoader(folder_of(folder), 4), [PrefetchCallback(fuse=False)])
    fit(PrefetchDataModule(folder_of(folder), num_workers=0, fuse=False), [])
    assert spy() == "nothing"


@pytest.mark.parametrize("workers", [0, 2])
def test_the_datamodule_fuses_too(folder, spy, workers):
    def data(fuse):
        return PrefetchDataModule(Subset(folder_of(folder), range(9)), batch_size=4, num_workers=workers, fuse=fuse)

    assert fit(data(False), []) == fit(data(True), [])
    assert spy() == "bytes"


def test_whoever_else_reads_the_persistent_workers_gets_floats(folder):
    def run(ours):
        loader, peeks = DataLoader(folder_of(folder, fixed()), 4, **KEPT), []
        peek = LambdaCallback(
            on_train_epoch_end=lambda t, _: peeks.extend(facts(next(iter(x))) for x in (loader, t.train_dataloader))
        )
        return fit(loader, ours, callbacks=[peek]), peeks

    assert run([PrefetchCallback()]) == run([])


def test_a_resumed_run(folder):
    def run(ours):
        saver = ModelCheckpoint(".", f"{len(ours)}")
        fit(
            DataLoader(folder_of(folder), 4, True, **KEPT),
            ours,
            max_epochs=1,
            callbacks=[saver],
            enable_checkpointing=True,
        )
        return fit(DataLoader(folder_of(folder), 4, True, **KEPT), ours, checkpoint=saver.best_model_path, max_epochs=3)

    assert run([PrefetchCallback()]) == run([])


def test_a_damaged_file_gives_stocks_error_or_timms_way_round(folder):
    (folder / "cat/2.jpg").write_bytes((folder / "cat/2.jpg").read_bytes()[:-300])
    with pytest.raises(OSError, match="truncated"):
        fit(DataLoader(folder_of(folder), 4), [PrefetchCallback()])
    data = timm.data.ImageDataset(str(folder), transform=PIPELINES["timm-train"][0])
    assert fit(DataLoader(data, 4, **WORKERS), [PrefetchCallback()]) == fit(DataLoader(data, 4, **WORKERS), [])


def test_every_real_image(real_data):
    data = datasets.ImageFolder(
        real_data, classic(v1), is_valid_file=lambda p: p.lower().endswith(EXTENSIONS), allow_empty=True
    )
    assert len(data) > 450
    runs = [fit(DataLoader(data, 16, **WORKERS), ours, max_epochs=1) for ours in ([], [PrefetchCallback()])]
    assert runs[0] == runs[1]


EXTENSIONS = (*datasets.folder.IMG_EXTENSIONS, ".gif", ".mpo")


@pytest.mark.parametrize("planar", [True, False])
def test_the_table_in_torch_as_on_a_device_equals_the_kernels(monkeypatch, planar):
    batch = conversion.PendingBatch(torch.randint(256, (2, 5, 7, 3), dtype=torch.uint8), torch.randn(3, 256), planar)
    by_kernel = facts(conversion.finish_pending(pickle.loads(pickle.dumps(batch))))
    monkeypatch.setattr(lookup, "library", lambda: None)
    assert facts(conversion.finish_pending(batch)) == by_kernel


def test_the_summary_says_what_was_fused_and_saved(folder, capsys, monkeypatch):
    fit(DataLoader(folder_of(folder), 4), [PrefetchCallback()])
    text = capsys.readouterr().out
    assert "Fused: decoding, RandomResizedCrop, RandomHorizontalFlip, ToTensor, Normalize." in text
    assert choice.path_in_use() in text
    monkeypatch.setattr(plan.Plan, "seconds_saved", lambda self, files: 0.5 * (len(files) == 8))
    fit(DataLoader(folder_of(folder), 4), [PrefetchCallback()])
    assert "saved about 12.0 s" in capsys.readouterr().out


def test_the_advice_fits_the_run(folder):
    def says(data, fuse=True):
        return advice(
            StageStats(steps=20, epochs=2, seconds=2, wait_seconds=1), DataLoader(data, **WORKERS), 2, False, fuse
        )

    assert "leave fuse on" in says(folder_of(folder), fuse=False)
    assert "cache=" in says(folder_of(folder))
    assert "path to lit_prefetch.images.fuse" in says(Own(folder, fixed()))
