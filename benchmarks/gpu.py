"""ResNet-50 in bf16 and a copy-bound model on a GPU, against the limit of data that is already there.

It needs torch, torchvision and lightning alone: `python -m benchmarks.gpu` from the project's root.
"""

import argparse
import logging
import statistics
import time
import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader
from torchvision.models import resnet50

from lit_prefetch import PrefetchCallback, PrefetchDataModule


class Images:
    """Float images that cost nothing to make, so that moving them is all there is to hide."""

    def __init__(self, count, size):
        self.count, self.pool = count, torch.randn(16, 3, size, size)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.pool[index % 16], index % 1000


class OneAhead:
    """The usual hand-written prefetcher: the next batch is copied on a side stream during the step."""

    def __init__(self, loader, device):
        self.loader, self.device = loader, device

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        if self.device.type != "cuda":
            yield from self.loader
            return
        side, ready = torch.cuda.Stream(self.device), None
        for batch in self.loader:
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.stream(side):
                coming = [tensor.to(self.device, non_blocking=True) for tensor in batch]
            for tensor in coming:
                tensor.record_stream(torch.cuda.current_stream())
            if ready is not None:
                yield ready
            ready = coming
        torch.cuda.current_stream().wait_stream(side)
        yield ready


class Model(LightningModule):
    def __init__(self, kind, warm_up):
        super().__init__()
        small = [
            torch.nn.Conv2d(3, 64, 8, 8),
            torch.nn.AdaptiveAvgPool2d(1),
            torch.nn.Flatten(),
            torch.nn.Linear(64, 1000),
        ]
        self.net = (resnet50() if kind == "resnet50" else torch.nn.Sequential(*small)).to(
            memory_format=torch.channels_last
        )
        self.warm_up = warm_up

    def now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def training_step(self, batch):
        if self.global_step == self.warm_up:
            self.began = self.now()
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        if self.trainer.is_last_batch:
            self.steps_per_second = (self.global_step - self.warm_up) / (self.now() - self.began)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def measure(kind, contender, options):
    device, images = torch.device(options.device), Images(options.steps * options.batch_size, options.size)
    workers = {"batch_size": options.batch_size, "num_workers": options.workers}
    data = DataLoader(images, pin_memory=True, persistent_workers=True, **workers)
    if contender == "already on the device":
        batch = [tensor.to(device) for tensor in next(iter(DataLoader(images, options.batch_size)))]
        data = DataLoader([batch] * options.steps, None)
    elif contender == "one-batch prefetcher":
        data = OneAhead(data, device)
    elif contender == "PrefetchDataModule":
        data = PrefetchDataModule(images, worker_type="thread", report=False, **workers)
    model = Model(kind, options.steps // 4)
    Trainer(
        accelerator=device.type,
        devices=1,
        precision="bf16-mixed",
        max_epochs=1,
        benchmark=True,
        callbacks=[PrefetchCallback(report=False)] * (contender == "PrefetchCallback"),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, data)
    return model.steps_per_second * options.batch_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch-size": 128, "size": 224, "steps": 120, "workers": 8, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="cpu only checks that this runs")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    contenders = ("already on the device", "stock", "one-batch prefetcher", "PrefetchCallback", "PrefetchDataModule")
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU")
    print("| Model | Data | Images/s | Of the limit |\n|---|---|---|---|")
    for kind in ("resnet50", "copy-bound"):
        rounds = [[measure(kind, contender, options) for contender in contenders] for _ in range(options.rounds)]
        for contender, rates in zip(contenders, zip(*rounds, strict=True), strict=True):
            share = statistics.median(rate / others[0] for rate, others in zip(rates, rounds, strict=True))
            rate = f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
            print(f"| {kind} | {contender} | {rate} | {share:.1%} |")


if __name__ == "__main__":
    main()
