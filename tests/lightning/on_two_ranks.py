"""Scenarios for two real gloo processes. Starting those is slow, so one launch runs them all.

Usage: on_two_ranks.py STRATEGY NODES [SCENARIO ...]. Each rank writes SCENARIO.RANK.json.
"""

import itertools
import json
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from lightning.fabric import Fabric
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.utils.data import ConcatDataset, DataLoader
from torchmetrics import CatMetric, MeanMetric
from torchvision import datasets
from torchvision import transforms as t

from lit_prefetch import DataError, Loader, PrefetchCallback, PrefetchDataModule, Prefetcher, pad_collate
from lit_prefetch._utils import ranks
from lit_prefetch._utils.ranks import Collectives
from lit_prefetch.dali import DaliTFRecords
from lit_prefetch.datasets import ImageFolder, ParquetImages
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from lit_prefetch.images._cache.cache import content_key
from lit_prefetch.images._cache.pictures import get_decoded
from lit_prefetch.samplers import LengthBuckets, Sequential
from tests.helpers import Drawing, Numbers, Recorder, Stream, Texts, flat, plain, seed_all, trainer
from tests.images.stand_ins import WithoutKernels, using
from tests.samplers.cases import CASES
from tests.samplers.test_orders import TwoByFour

STRATEGY, NODES = (sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 2 else ("ddp", 1)


class Model(Recorder):
    def __init__(self, name):
        super().__init__()
        self.name, self.mean, self.all = name, MeanMetric(), CatMetric()
        self.results = {"warnings": []}

    def setup(self, stage):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_, **__: self.results["warnings"].append(str(message))

    def loss(self, batch, stage):
        if self.name == "dali":
            batch = batch[1][:, None].expand(-1, 3).float()
        elif self.name.startswith("texts"):
            batch = batch[:, :1].expand(-1, 3) - 1.0
        return super().loss(batch[0].mean((2, 3)) if self.name.startswith("images") else batch, stage)

    def validation_step(self, batch, batch_idx):
        self.loss(batch, "val")
        values = torch.tensor(self.seen["val"][-1])[:, 0]
        self.log("mean", values.mean(), sync_dist=True, on_step=True, on_epoch=True, batch_size=len(values))
        self.log("sum", values.sum(), sync_dist=True, reduce_fx="sum")
        self.mean.update(values)
        self.all.update(values)
        self.log("metric", self.mean)

    def on_validation_epoch_end(self):
        self.results["all"] = sorted(self.all.compute().reshape(-1).tolist())
        self.all.reset()

    def on_predict_end(self):
        self.results["predictions"] = plain(self.trainer.predict_loop.predictions)

    def teardown(self, stage):
        metrics = plain(dict(self.trainer.callback_metrics))
        results = {**self.seen, **self.results, **metrics, "weights": plain(self.layer.weight.data)}
        Path(f"{self.name}.{self.global_rank}.json").write_text(json.dumps(results))


class ByRank(Stream):
    def __iter__(self):
        rank = torch.distributed.get_rank()
        return iter(Stream(self.size[rank], 100 * rank))


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        self.layer, mesh = torch.nn.Linear(3, 2), self.device_mesh
        if mesh["tensor_parallel"].size() > 1:
            parallelize_module(self.layer, mesh["tensor_parallel"], ColwiseParallel(output_layouts=Replicate()))
        else:
            fully_shard(self.layer, mesh=mesh["data_parallel"])

    def teardown(self, stage):
        Path(f"{self.name}.{self.global_rank}.json").write_text(json.dumps(self.seen))


class TensorParallel(DDPStrategy):
    """One data-parallel replica on two nodes."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}


def module(train=None, val=None, **options):
    return PrefetchDataModule(train, val, **{"batch_size": 2, "num_workers": 0, "seed": 4, **options})


def launch(name, data, method="fit", checkpoint=None, **options):
    seed_everything(0)
    defaults = {"strategy": STRATEGY, "devices": 2 // NODES, "num_nodes": NODES, "num_sanity_val_steps": 0}
    runner = trainer(**{**defaults, **options})
    source = {"datamodule": data} if isinstance(data, PrefetchDataModule) else {"train_dataloaders": data}
    getattr(runner, method)(Model(name), **source, ckpt_path=checkpoint)
    return runner


def callback():
    # Forking gives stock's results too, and sooner.
    launch("stock", DataLoader(Numbers(14), 2, True), strategy=STRATEGY.replace("spawn", "fork"))
    launch("callback", DataLoader(Numbers(14), 2, True), callbacks=[PrefetchCallback()])


def fused():
    for name, callbacks in (("images-stock", []), ("images-fused", [PrefetchCallback()])):
        data = datasets.ImageFolder("photos", t.Compose([t.RandomResizedCrop(8), t.ToTensor()]))
        launch(name, DataLoader(data, 2, True, num_workers=1, persistent_workers=True), callbacks=callbacks)


def exact():
    launch("exact", module(Numbers(9, True), Numbers(9)))


def without_lightnings_sampler():
    launch("sharded", module(Numbers(8)), use_distributed_sampler=False, max_epochs=1)
    whole = module(Loader(Numbers(8), 2, rank=0, world_size=1))
    launch("whole", whole, use_distributed_sampler=False, max_epochs=1)


def padding():
    launch("batch_of_one", module(Numbers(4), Numbers(5, first=1), batch_size=1))
    launch("one_sample", module(val=Numbers(1, first=7)), "validate")
    launch("predict", module(predict=Numbers(3), batch_size=1), "predict")


def streams():
    launch("uneven", module(ByRank([10, 15]), ByRank([3, 8])), max_epochs=1)
    launch("unsharded", module(Stream(12), Stream(9), num_workers=2), max_epochs=1)
    launch("one_batch", module(val=Stream(2, first=3)), "validate")
    launch("uneven_callback", DataLoader(ByRank([10, 15])), callbacks=[PrefetchCallback()], max_epochs=1)


def others():
    launch("batch_sampler", module(Numbers(32), sampler=TwoByFour()))
    launch("tensor_parallel", module(Numbers(6, True)), strategy=TensorParallel())
    launch("dali", module(*(DaliTFRecords("records", CenterCrop(8), batch_size=2, shuffle=s) for s in (True, False))))


def node_cache():
    """Each rank's budget holds over half the images, and so the node's holds them all."""
    data = ImageFolder("photos", RandomResizedCrop(8, reduced_decode=False), "110kB")
    rank = launch("dali", module(data), max_epochs=1).global_rank
    torch.distributed.barrier()
    keys = [content_key(Path(data.sample_path(index)).read_bytes()) for index in range(len(data))]
    Path(f"cached.{rank}.json").write_text(
        json.dumps([get_decoded(data._own_image_cache(), key) is not None for key in keys])
    )


def two_columns():
    """Each dataset reads another image of the same rows."""
    parts = [ParquetImages("rows.parquet", CenterCrop(8, 8), image=name, cache="10MB") for name in ("dark", "light")]
    launch("images-columns", module(ConcatDataset(parts), sampler=Sequential(), device_transform=_as_floats))


def _as_floats(batch):
    return [batch[0].float(), batch[1]]


def callbacks_cache():
    callback = PrefetchCallback(cache="10MB")
    data = datasets.ImageFolder("photos", t.Compose([t.RandomResizedCrop(8), t.ToTensor()]))
    loader = DataLoader(data, 2, shuffle=True, num_workers=1)
    rank = launch("images-cached", loader, callbacks=[callback], max_epochs=3).global_rank
    Path(f"lookups.{rank}.json").write_text(json.dumps(callback._prefetch_cache.table.lookups()))


def _model_parallel(name, **sizes):
    for data in (module(Numbers(8, True)), DataLoader(Numbers(8, True), 2, True)):
        seed_everything(0)
        runner = trainer(strategy=ModelParallelStrategy(**sizes), devices=2, callbacks=[PrefetchCallback()])
        runner.fit(Sharded(f"{name}-{type(data).__name__}"), data)


def tensor_parallel():
    _model_parallel("tensor", data_parallel_size=1, tensor_parallel_size=2)


def fsdp2():
    _model_parallel("fsdp2", data_parallel_size=2, tensor_parallel_size=1)


def agreement():
    """Votes as beside a GPU, different data, and a requeue signal that reaches only one rank."""
    rank, ranks = torch.distributed.get_rank(), Collectives(torch.device("meta"))
    found = {"votes": [ranks.vote(yes) for yes in (True, rank == 1, False)], "requeued": []}
    data = ImageFolder("photos/cat" if rank else "photos", CenterCrop(8))
    try:
        launch("dali", module(data))
    except DataError as error:
        found["error"] = str(error)

    def send(runner, *_):
        if (rank, runner.global_step) == (1, 1):
            signal.raise_signal(signal.SIGUSR1)

    runner = trainer(strategy="ddp", devices=2, callbacks=[LambdaCallback(on_train_batch_start=send)])
    environment = runner._accelerator_connector.cluster_environment
    environment.auto_requeue, environment.requeue_signal = True, signal.SIGUSR1  # As under SLURM.
    signal.signal(signal.SIGUSR1, lambda *_: found["requeued"].append(runner.global_step))
    runner.fit(Recorder(), module(Numbers(32)))
    Path(f"agreement.{rank}.json").write_text(json.dumps(found))


def resume():
    for name, case in CASES.items():
        (train, sampler), (again, same) = case(), case()
        launch(f"unbroken-{name}", module(train, sampler=sampler))
        launch("stopped", module(again, sampler=same), max_steps=7).save_checkpoint(f"{name}.ckpt")
        launch(f"resumed-{name}", module(again, sampler=same), checkpoint=f"{name}.ckpt")


def token_budget():
    def data():
        texts = Texts([1 + index * 7 % 23 for index in range(90)])
        sampler = LengthBuckets(texts.lengths, max_tokens=64)
        return module(
            texts, texts, sampler=sampler, eval_batch_sampler=sampler, collate_fn=pad_collate, num_workers="auto"
        )

    launch("texts-unbroken", data())
    launch("texts-stopped", data(), max_steps=7).save_checkpoint("texts.ckpt")
    launch("texts-resumed", data(), checkpoint="texts.ckpt")


class ByRankSeed(Model):
    def __init__(self, name, seed):
        super().__init__(name)
        self.dropout, self.seed = 0.5, seed

    def setup(self, stage):
        super().setup(stage)
        seed_all(self.seed + self.global_rank)


def _fit_by_rank(name, data, checkpoint=None, callbacks=()):
    seed_everything(0)
    runner = trainer(strategy=STRATEGY, devices=2, max_epochs=3, callbacks=[*callbacks, PrefetchCallback(resume=True)])
    runner.fit(ByRankSeed(name, 10 if checkpoint else 0), data, ckpt_path=checkpoint)


def _save_at_13(runner, *_):
    if runner.global_step == 13:
        runner.save_checkpoint("13.ckpt")


def _save_on_rank_0_alone(runner, *_):
    """As after an error there. Lightning's own `save_checkpoint` would then wait for the other rank."""
    if runner.global_step == 13 and runner.is_global_zero:
        torch.save(runner._checkpoint_connector.dump_checkpoint(), "alone.ckpt")


EXACT = {
    "inline": lambda: DataLoader(Drawing(80), 4, shuffle=True),
    "workers": lambda: DataLoader(Drawing(80), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "datamodule": lambda: module(Numbers(80, True), batch_size=4),
}


def exact_resume():
    for name, data in EXACT.items():
        _fit_by_rank(f"whole-{name}", data(), callbacks=[LambdaCallback(on_train_batch_end=_save_at_13)])
        _fit_by_rank(f"rest-{name}", data(), "13.ckpt")


def lone_checkpoint():
    with mock.patch.object(ranks, "_PATIENCE", 0.1):
        _fit_by_rank("lone", EXACT["inline"](), callbacks=[LambdaCallback(on_train_batch_end=_save_on_rank_0_alone)])
    _fit_by_rank("after-lone", EXACT["inline"](), "alone.ckpt")


class Gathering(Model):
    def training_step(self, batch):
        self.all_gather(batch)
        return super().training_step(batch)

    def on_validation_epoch_end(self):
        self.results["gathered"] = self.all_gather(torch.tensor(flat(self.seen["val"]))).tolist()


def gathering():
    errors = []
    cases = {
        "gather-stock": ("validate", DataLoader(Numbers(11), 4)),
        "gather-padded": ("validate", module(val=Numbers(11), batch_size=4, pad_ranks=True)),
        "gather-even": ("validate", module(val=Numbers(12), batch_size=4)),
        "gather-padded-train": ("fit", module(Numbers(9), pad_ranks=True)),
        "gather-uneven": ("validate", module(val=Numbers(11), batch_size=4)),
        "gather-uneven-train": ("fit", module(Numbers(11))),
    }
    for name, (method, data) in cases.items():
        try:
            getattr(trainer(strategy="ddp", devices=2, max_epochs=1), method)(Gathering(name), data)
        except ValueError as error:
            errors.append(str(error))
    Path(f"gather-errors.{torch.distributed.get_rank()}.json").write_text(json.dumps(errors))


class Normalizing(Recorder):
    def training_step(self, batch):
        torch.nn.functional.batch_norm(batch, None, None, training=True)
        return super().training_step(batch)


def lone_sample():
    for option in ("drop_last", "pad_ranks", "overlap_epochs"):
        data = module(Numbers(11), batch_size=4, **{option: True})
        trainer(strategy="ddp", devices=2, max_epochs=1).fit(Normalizing(), data)
        Path(f"trained with {option}").touch()


def decoding():
    for decode in ("cpu", "gpu"):
        seed_everything(0)
        data = module(
            ImageFolder("photos", RandomResizedCrop(8)), decode=decode, cache="10MB", device_transform=Normalize()
        )
        with using(WithoutKernels()):
            trainer(strategy="ddp", devices=2).fit(Model(f"images-{decode}"), data)


def with_fabric():
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    found = {}
    for kind in (Loader, DataLoader):
        seed_everything(fabric.global_rank if kind is Loader else 0)
        loader = Prefetcher(kind(Drawing(40), 4, shuffle=True), fabric=fabric)
        found[kind.__name__] = {"length": len(loader), "passes": [flat(loader), flat(loader)]}
    stock = fabric.setup_dataloaders(DataLoader(Drawing(40), 4, shuffle=True))
    found["stock"] = [flat(stock), flat(stock)]

    for name, seed in (("whole", 0), ("rest", 10)):
        seed_all(seed + fabric.global_rank)
        loader = Prefetcher(DataLoader(Drawing(40), 4, shuffle=True), fabric=fabric, resume=True)
        if name == "rest":
            fabric.load("fabric.ckpt", {"loader": loader})
        found[name] = []
        for batch in itertools.chain(loader, loader):
            found[name].append([plain(batch), torch.rand(()).item()])
            if name == "whole" and len(found[name]) == 3:
                fabric.save("fabric.ckpt", {"loader": loader})
    Path(f"fabric.{fabric.global_rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    for scenario in sys.argv[3:]:
        globals()[scenario]()
