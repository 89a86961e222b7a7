"""``profile``: time the loader alone over worker counts and types."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from lit_prefetch._loader.epochs import source_of
from lit_prefetch._loader.loader import Loader
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.limits import usable_cpus
from lit_prefetch._utils.nesting import count_samples
from lit_prefetch._utils.profiler import SampleTimes, profiling
from lit_prefetch._utils.progress import with_progress
from lit_prefetch.dali import DaliTFRecords
from lit_prefetch.datasets import ImageRecords
from lit_prefetch.diagnose.sources import first_loader, is_datamodule, with_workers
from lit_prefetch.images._backends.cpu import cpu_backend

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule


@dataclass(frozen=True)
class Trial:
    """One setting, as measured.

    Attributes:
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

    Attributes:
        trials: Each setting that was tried.
        phases: The seconds that a sample spends on one thread in reading, in decoding, in each step of a transform, in
            each function of yours and in collation. ``dataset`` has the rest.
        count_key: The argument that sets the number of workers.
        image_path: What decoded the images, for a built-in dataset or one that was fused.
        of_data_loader: Whether the best setting is one for a ``DataLoader``, and not a config override.
    """

    trials: list[Trial]
    phases: dict[str, float]
    count_key: str = "num_workers"
    image_path: str | None = field(default=None, kw_only=True)
    of_data_loader: bool = field(default=False, kw_only=True)

    @property
    def best(self) -> Trial:
        """The fewest workers that come within 3% of the fastest."""
        top = max(trial.samples_per_second for trial in self.trials)
        return min((t for t in self.trials if t.samples_per_second >= 0.97 * top), key=lambda t: t.num_workers)

    def __str__(self) -> str:
        best = self.best
        total = sum(self.phases.values())
        lines = [f"{'type':<9}{'workers':>8}{'samples/s':>12}{'first batch':>14}"]
        lines += [
            f"{t.worker_type:<9}{t.num_workers:>8}{t.samples_per_second:>12,.0f}{t.first_batch_seconds:>12.2f} s"
            for t in self.trials
        ]
        lines += ["", "Time for each sample, on one thread:"]
        width = max(map(len, self.phases), default=0)
        for name, seconds in self.phases.items():
            lines.append(f"  {name:<{width}}{seconds * 1000:>9.3f} ms{seconds / total:>6.0%}")
        if self.image_path:
            lines.append(f"Images go through {self.image_path}.")
        if self.of_data_loader and best.worker_type != "thread":
            return "\n".join([*lines, "", f"Best: num_workers={best.num_workers}"])
        kind = f" data.worker_type={best.worker_type}" if best.worker_type in ("thread", "process") else ""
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
        began = time.perf_counter()
        samples = 0
        elapsed = 0.0
        while elapsed < seconds or not samples:
            samples += count_samples(next(batches))
            elapsed = time.perf_counter() - began
        del batches
    return samples / elapsed, first


def _phases(loader: Loader, seconds: float) -> dict[str, float]:
    times = SampleTimes()
    samples = 0
    batches = _endless(loader)
    next(batches)  # It pays for the set-up of the loader and the dataset.
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or not samples:
        with profiling(times.add):
            batch = next(batches)
        samples += count_samples(batch)
    return {name: value / samples for name, value in times.seconds.items()}


def profile(
    datamodule: "LightningDataModule | Iterable[Any]",
    *,
    split: str = "train",
    workers: Sequence[int] | None = None,
    worker_types: Sequence[str] | None = None,
    seconds: float = 2.0,
    progress: bool = True,
) -> Profile:
    """Run a loader for ``seconds`` in each setting. Print the result for a table.

    Args:
        datamodule: Any LightningDataModule, a ``DataLoader``, a wrapper around one, or a ``Loader``.
        split: Of a DataModule, whose first loader to run: train, val, test or predict.
        workers: The default is 0, and powers of two up to twice the CPUs.
        worker_types: The default is both, and for a ``DataLoader`` processes alone. Pass ``["process"]`` for a
            dataset that is not thread-safe.
        seconds: How long each setting runs.
        progress: Whether to show progress.
    """
    loader = first_loader(datamodule, split)
    cpus = usable_cpus()
    of_data_loader = isinstance(loader, DataLoader) and not is_datamodule(datamodule)
    counts = sorted({0, cpus, *(2**n for n in range(cpus.bit_length() + 1))}) if workers is None else workers
    kinds = worker_types or (("process",) if of_data_loader else ("thread", "process"))
    is_dali = isinstance(loader, DaliTFRecords)
    if is_dali:
        kinds = ("dali",)
    elif dataset_parts.is_stream(getattr(loader, "dataset", ())):
        kinds = [kind for kind in kinds if kind != "thread"]
    settings = [(kind, count) for kind in kinds for count in counts if count]
    if 0 in counts and not is_dali:
        settings.insert(0, ("inline", 0))
    trials = []
    for kind, count in with_progress(settings, "Profiling", len(settings)) if progress else settings:
        trial = with_workers(loader, 1 if is_dali else count, kind if kind == "process" else "thread")
        if isinstance(trial, DaliTFRecords):
            trial.num_threads = count
        trials.append(Trial(kind, count, *_time(trial, seconds, count if kind == "process" else 0)))
    with with_workers(loader, 0, "thread") as inline:
        ours = not is_dali and any(isinstance(part, ImageRecords) for part in dataset_parts.parts(inline.dataset))
        key = "num_threads" if is_dali else "num_workers"
        phases = _phases(inline, seconds)
        fused = any(fusing.stats.done for fusing in source_of(inline).fusings)
        image_path = cpu_backend().name if ours or fused else None
        return Profile(trials, phases, key, image_path=image_path, of_data_loader=of_data_loader)
