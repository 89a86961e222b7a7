"""The few lines at the end of ``fit`` that say whether data was the bottleneck."""

from lit_prefetch._core.stats import StageStats
from lit_prefetch._core.traits import has_trait
from lit_prefetch._loading.epochs import EpochLoader
from lit_prefetch._workers import inspection
from lit_prefetch.datasets.image_records import ImageRecords

# Below this share of waiting, nothing that a user could change is worth the trouble.
DATA_BOUND = 0.1


def advice(stats: StageStats, loader: object, cpus: int, overlaps: bool) -> str:
    """The one change most likely to shorten the wait."""
    ours, workers = isinstance(loader, EpochLoader), getattr(loader, "num_workers", None)
    if stats.first_batch_seconds > stats.wait_seconds / 2 and stats.steps > stats.epochs:
        if stats.epochs == 1:
            return "none for a longer run, as most of the wait was for the very first batch"
        if workers and not ours and not getattr(loader, "persistent_workers", True):
            return "set persistent_workers=True, as most of the wait is at the start of each epoch"
        if not overlaps:
            return "use PrefetchDataModule with overlap_epochs, as most of the wait is at the start of each epoch"
    if workers is None:
        return "load in parallel: give the dataset to PrefetchDataModule"
    if workers < cpus:
        return f"raise num_workers from {workers} to {cpus}"
    parts = list(inspection.parts(getattr(loader, "dataset", None)))
    images = [part for part in parts if isinstance(part, ImageRecords)]
    if any(not has_trait(part, "thread_safe") for part in images):
        return "use the built-in RandomResizedCrop, with Normalize as the device_transform"
    if any(part.cache is None for part in images):
        return "keep decoded images in memory, with cache='8GB' or what fits"
    return "find the slow part with lit_prefetch.diagnose.profile; if it is I/O, use more workers than CPUs"


def lines(by_rank: list[dict[str, StageStats]], changes: list[str]) -> list[str]:
    trained = {rank: stats["train"] for rank, stats in enumerate(by_rank) if "train" in stats}
    if not any(stats.steps for stats in trained.values()):
        return []
    slowest = max(trained, key=lambda rank: trained[rank].wait_fraction)
    train, val = trained[slowest], by_rank[slowest].get("val")
    share = train.wait_fraction
    gain = f"up to {1 / (1 - share):.2f}x as fast" if share < 0.99 else "over 100x as fast"
    text = [
        f"lit_prefetch: training was {'data-bound' if share >= DATA_BOUND else 'compute-bound'}. It waited for data "
        f"{share:.0%} of the time ({train.wait_per_step * 1000:.1f} ms a step, "
        f"{sum(stats.samples_per_second for stats in trained.values()):,.0f} samples/s).",
        f"  With no waiting it would be {gain}.",
    ]
    if val is not None and val.steps:
        text.append(f"  Validation waited {val.wait_fraction:.0%} of its time.")
    if len(by_rank) > 1:
        text.append(f"  Rank {slowest} was the slowest to load; the waits above are its own.")
    if replaced := sum(stats.replaced_samples for stats in trained.values()):
        text.append(f"  Bad samples replaced: {replaced}.")
    helps = changes[slowest] if share >= DATA_BOUND else "a faster step, as loading keeps up"
    return [*text, f"  Most likely to help: {helps}."]
