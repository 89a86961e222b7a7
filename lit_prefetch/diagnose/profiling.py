"""``profile``: time the loader alone over worker counts and types."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from lit_prefetch._core.cpus import usable_cpus
from lit_prefetch._core.errors import DataError
from lit_prefetch._core.nesting import count_samples
from lit_prefetch._core.sample import current
from lit_prefetch._loading.loader import Loader
from lit_prefetch._workers import inspection
from lit_prefetch.dali import DaliTFRecords
from lit_prefetch.datasets import ImageRecords
from lit_prefetch.diagnose.sources import loaders_of, with_workers
from lit_prefetch.images._kernel.choice import path_in_use

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule


@dataclass(frozen=True)
class Trial:
    """One setting, as measured.

    Args:
        worker_type: Inline, thread or process.
        num_workers: How many there were.
        samples_per_second: The speed.
        first_batch_seconds: The wait for the first batch.
    """

    worker_type: str
    num_workers: int
    samples_per_second: float
    first_batch_seconds: float


@dataclass(frozen=True)
class Profile:
    """What ``profile`` found. Print it for a table.

    Args:
        trials: Each setting that was tried.
        phases: The seconds that a sample spends in each phase, on one thread.
        count_key: The argument that sets the number of workers.
        image_path: What decoded the images, for a built-in dataset.
    """

    trials: list[Trial]
    phases: dict[str, float]
    # The config key that the worker count belongs to.
    count_key: str = "num_workers"
    # What decoded the images, if they are ours.
    image_path: str | None = field(default=None, kw_only=True)

    @property
    def best(self) -> Trial:
        """The fewest workers that come within 3% of the fastest."""
        top = max(trial.samples_per_second for trial in self.trials)
        return min((t for t in self.trials if t.samples_per_second >= 0.97 * top), key=lambda t: t.num_workers)

    def __str__(self) -> str:
        best, total = self.best, sum(self.phases.values())
        lines = [f"{'type':<9}{'workers':>8}{'samples/s':>12}{'first batch':>14}"]
        lines += [
            f"{t.worker_type:<9}{t.num_workers:>8}{t.samples_per_second:>12,.0f}{t.first_batch_seconds:>12.2f} s"
            for t in self.trials
        ]
        lines += ["", "Time for each sample, on one thread:"]
        lines += [f"  {name:<10}{value * 1000:>9.3f} ms{value / total:>6.0%}" for name, value in self.phases.items()]
        lines += [f"Images go through {self.image_path}."] * bool(self.image_path)
        kind = f" data.worker_type={best.worker_type}" * (best.worker_type in ("thread", "process"))
        return "\n".join([*lines, "", f"Best: data.{self.count_key}={best.num_workers}{kind}"])


def _endless(loader: Loader) -> Iterator[Any]:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise DataError("the loader gives no batch")


def _time(loader: Loader, seconds: float, skip: int) -> tuple[float, float]:
    with loader:
        began = time.perf_counter()
        batches = _endless(loader)
        next(batches)
        first = time.perf_counter() - began
        # The other workers' first batches were loaded in that time too.
        list(itertools.islice(batches, skip))
        began, samples = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds or not samples:
            samples += count_samples(next(batches))
        del batches
    return samples / elapsed, first


def _phases(loader: Loader, seconds: float) -> dict[str, float]:
    spent, last, samples = dict.fromkeys(("read", "decode", "transform", "collate"), 0.0), 0.0, 0

    def mark_phase(phase: str) -> None:
        nonlocal last
        now = time.perf_counter()
        spent[phase], last = spent[phase] + now - last, now

    batches, current.timer = _endless(loader), mark_phase
    try:
        while sum(spent.values()) < seconds or not samples:
            last = time.perf_counter()
            samples += count_samples(next(batches))
            mark_phase(
                "transform" if isinstance(loader, DaliTFRecords) or inspection.is_stream(loader.dataset) else "collate"
            )
    finally:
        current.timer = None
    if not spent["read"] and not spent["decode"]:  # A foreign dataset is one black box.
        spent = {"dataset": spent["transform"], "collate": spent["collate"]}
    return {name: value / samples for name, value in spent.items()}


def profile(
    datamodule: "LightningDataModule",
    *,
    split: str = "train",
    workers: Sequence[int] | None = None,
    worker_types: Sequence[str] | None = None,
    seconds: float = 2.0,
    progress: bool = True,
) -> Profile:
    """Run the first loader of ``split`` for ``seconds`` in each setting. Print the result for a table.

    Args:
        datamodule: Any LightningDataModule.
        split: One of train, val, test and predict.
        workers: The default is 0, and powers of two up to twice the CPUs.
        worker_types: The default is both. Pass ``["process"]`` for a dataset that is not thread-safe.
        seconds: How long each setting runs.
        progress: Whether to show progress.
    """
    loader, cpus = loaders_of(datamodule, split)[0], usable_cpus()
    counts = sorted({0, cpus, *(2**n for n in range(cpus.bit_length() + 1))}) if workers is None else workers
    kinds = worker_types or ("thread", "process")
    is_dali = isinstance(loader, DaliTFRecords)
    if is_dali:
        kinds = ("dali",)
    elif inspection.is_stream(getattr(loader, "dataset", ())):
        kinds = [kind for kind in kinds if kind != "thread"]
    settings = [("inline", 0)] * (0 in counts and not is_dali) + [(k, n) for k in kinds for n in counts if n]
    trials = []
    for kind, count in tqdm(settings, "Profiling", disable=not progress, leave=False):
        trial = with_workers(loader, 1 if is_dali else count, kind if kind == "process" else "thread")
        if isinstance(trial, DaliTFRecords):
            trial.num_threads = count
        trials.append(Trial(kind, count, *_time(trial, seconds, count if kind == "process" else 0)))
    with with_workers(loader, 0, "thread") as inline:
        ours = not is_dali and any(isinstance(part, ImageRecords) for part in inspection.parts(inline.dataset))
        key = "num_threads" if is_dali else "num_workers"
        return Profile(trials, _phases(inline, seconds), key, image_path=path_in_use() if ours else None)
