import json
import time

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch._lightning.report import advice, cache_advice, lines
from lit_prefetch._prefetch.stats import StageStats
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop
from lit_prefetch.images._context import FusionStats
from lit_prefetch.images._fusing.loader_fusing import Fusing
from tests.helpers import Numbers, Recorder, trainer


class Slow(Numbers):
    def __getitem__(self, index):
        time.sleep(0.1)
        return super().__getitem__(index)


@pytest.mark.slow
def test_the_report_names_the_bottleneck(capsys):
    trainer(callbacks=[callback := PrefetchCallback()], max_epochs=1).fit(Recorder(), DataLoader(Slow(8)))
    text = capsys.readouterr().out
    assert "data-bound" in text and "raise num_workers" in text and callback.stats["train"].wait_fraction > 0.5
    slow_step = LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.1))
    trainer(callbacks=[callback, slow_step], max_epochs=1).fit(Recorder(), DataLoader(Numbers(8)))
    assert "compute-bound" in capsys.readouterr().out and callback.stats["train"].queue_fill > 0
    trainer(callbacks=[PrefetchCallback(report=False)]).fit(Recorder(), DataLoader(Numbers(2)))
    assert capsys.readouterr().out == ""


def test_stats_reach_the_logger_and_the_trace(tmp_path):
    data = PrefetchDataModule(
        Numbers(10), Numbers(3), batch_size=4, num_workers=0, device_transform=abs, trace="t/run.json"
    )
    trainer(logger=(logger := CSVLogger(".")), log_every_n_steps=2).fit(Recorder(), data)
    counts = {stage: (stats.steps, stats.samples, stats.epochs) for stage, stats in data.stats.items()}
    assert counts == {"sanity_check": (1, 3, 1), "train": (6, 20, 2), "val": (2, 6, 2)}
    columns = (tmp_path / logger.log_dir / "metrics.csv").read_text().splitlines()[0].split(",")
    assert {f"prefetch/{stage}/{name}" for stage in ("train", "val") for name in StageStats().as_dict()} <= set(columns)
    spans = [event for event in json.loads((tmp_path / "t/run.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert all(span["dur"] >= 0 and span["ts"] >= 0 for span in spans)
    assert [sum(span["name"] == name for span in spans) for name in ("load", "copy", "wait", "step")] == [9] * 4


def test_the_slowest_rank_and_the_gain():
    ranks = [{"train": StageStats(steps=10, seconds=10, wait_seconds=wait)} for wait in (1, 7.5, 2)]
    text = "\n".join(lines(ranks, ["a", "buy disks", "c"]))
    assert all(part in text for part in ("data-bound", "75%", "4.00x", "Rank 1", "buy disks"))


def small(image):
    return np.array(image.resize((8, 8)))


@pytest.mark.parametrize(
    ("loader", "first_batch", "expected"),
    [
        (lambda _: DataLoader([0], num_workers=2), 0.9, "persistent_workers"),
        (lambda _: DataLoader([0], num_workers=1), 0, "from 1 to 2"),
        (lambda _: Loader(torch.arange(4), num_workers="auto"), 0, "workers would cost more than they save"),
        (lambda root: Loader(ImageFolder(root, small), num_workers=2), 0, "cache="),
        (lambda root: Loader(ImageFolder(root, small, "1GB"), num_workers=2), 0, "profile"),
        (lambda root: Loader(ImageFolder(root, CenterCrop(8)), num_workers=2), 0, "cache="),
    ],
)
def test_the_advice(folder, loader, first_batch, expected):
    stats = StageStats(steps=20, epochs=2, seconds=2, wait_seconds=1, first_batch_seconds=first_batch)
    loader = loader(folder)
    fusings = []
    if isinstance(loader, Loader):
        with loader:
            list(loader)
        fusings = loader._source.fusings
    assert expected in advice(stats, loader, cpus=2, overlaps=False, on_cache=cache_advice(stats, loader, fusings))


@pytest.mark.parametrize(
    ("workers", "seconds", "expected"), [(2, 0.01, "set num_workers=0"), (0, 0.01, "No change"), (1, 1, "from 1 to 2")]
)
def test_cheap_samples_need_no_workers(workers, seconds, expected):
    stats, fusing = StageStats(steps=20, samples=1000, epochs=2, seconds=2, wait_seconds=1), Fusing()
    fusing.count(FusionStats(fetches=20, seconds=seconds))
    assert expected in advice(stats, DataLoader([0], num_workers=workers), cpus=2, overlaps=False, fusings=[fusing])
