"""The few lines at the end of ``fit`` that say whether data was the bottleneck."""

from collections.abc import Sequence
from typing import Any

from lit_prefetch._core.stats import StageStats
from lit_prefetch._workers import inspection
from lit_prefetch._workers.fusion import Summary, summaries
from lit_prefetch.datasets import ImageRecords
from lit_prefetch.images._kernel.choice import library, path_in_use
from lit_prefetch.images.fused import Fused

# Below this share of waiting, nothing that a user could change is worth the trouble.
DATA_BOUND = 0.1


def _datasets(loader: object) -> list[Any]:
    dataset = getattr(loader, "dataset", None)
    return list(dataset.values()) if type(dataset) is dict else [dataset]


def _own_images(loader: object) -> list[ImageRecords]:
    return [part for data in _datasets(loader) for part in inspection.parts(data) if isinstance(part, ImageRecords)]


def advice(stats: StageStats, loader: object, cpus: int, overlaps: bool, fuse: bool = True) -> str:
    """The one change most likely to shorten the wait, of those that are not yet made and that keep the batches."""
    workers, images = getattr(loader, "num_workers", None), _own_images(loader)
    fusable = [summary for dataset in _datasets(loader) for summary in summaries(dataset)]
    if stats.first_batch_seconds > stats.wait_seconds / 2 and stats.steps > stats.epochs:
        if stats.epochs == 1:
            return "none for a longer run, as most of the wait was for the very first batch"
        why = "as most of the wait is at the start of each epoch"
        if getattr(loader, "persistent_workers", True) is not True and (workers or overlaps) and not _is_ours(loader):
            return f"set persistent_workers=True if the dataset does not change between epochs, {why}"
        if not overlaps:
            return f"use PrefetchDataModule with overlap_epochs, {why}"
    if workers is None:
        return "load in parallel: give the dataset to PrefetchDataModule"
    if workers < cpus:
        return f"raise num_workers from {workers} to {cpus}"
    if fusable and not fuse and not images:
        return "leave fuse on, which gives the same batches sooner"
    if (fusable or images) and library() is None:
        return "build the image kernel; the message at the start of the run says how"
    if any(part.cache is None for part in images):
        return "keep decoded images in memory, with cache='8GB' or what fits"
    foreign = [summary for summary in fusable if not isinstance(summary.dataset, ImageRecords)]
    if any(s.plan.geometry and not s.from_files and type(vars(s.dataset)["transform"]) is not Fused for s in foreign):
        return "have the dataset pass the file's path to lit_prefetch.images.fuse(transform), to decode only the crop"
    if any(summary.from_files for summary in foreign):
        return "keep decoded images in memory, with lit_prefetch.datasets.ImageFolder(root, transform, cache='8GB')"
    return "find the slow part with lit_prefetch.diagnose.profile; if it is I/O, use more workers than CPUs"


def _is_ours(loader: object) -> bool:
    """Whether it already keeps its workers, because all its code is known."""
    known = all(inspection.all_parts_have(dataset, "known_code") for dataset in _datasets(loader))
    return known and getattr(loader, "persistent_workers", None) == "auto"


def work_done(stats: StageStats, loader: object, fused: list[Summary]) -> list[str]:
    """What was fused, which path decoded the images, and about how much time that and reading ahead saved."""
    text = []
    if fused:
        names = ", ".join(["decoding"] * fused[0].from_files + [step.name for step in fused[0].plan.fused])
        each = fused[0].seconds_saved() or 0.0
        saved = f" That saved about {each * stats.samples:,.1f} s of CPU time ({each * 1000:.1f} ms a sample)."
        text.append(f"  Fused: {names}.{saved if each > 0 else ''}")
    if fused or _own_images(loader):
        text.append(f"  Images went through {path_in_use()}.")
    if (hidden := stats.load_seconds - stats.wait_seconds) >= 0.1:
        text.append(f"  Reading ahead hid about {hidden:,.1f} s of loading behind the steps.")
    return text


def lines(by_rank: list[dict[str, StageStats]], changes: list[str], work: Sequence[str] = ()) -> list[str]:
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
    if retried := sum(stats.retried_reads for stats in trained.values()):
        text.append(f"  Requests that were made again after a fault: {retried}.")
    helps = changes[slowest] if share >= DATA_BOUND else "a faster step, as loading keeps up"
    return [*text, *work, f"  Most likely to help: {helps}."]
