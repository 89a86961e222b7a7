"""The few lines at the end of ``fit`` that say whether data was the bottleneck."""

import math
from collections.abc import Sequence

from lit_prefetch._lightning import cache_report
from lit_prefetch._loader.cursor_source import CursorSource
from lit_prefetch._loader.epochs import EpochLoader, source_of
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._prefetch.stats import StageStats
from lit_prefetch._user_loader.fusing import data_loaders
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.traits import BUILT_IN
from lit_prefetch.images._backends.cpu import cpu_backend, wanted_path
from lit_prefetch.images._context import TENSOR_OPERATIONS, FusionStats, Operation
from lit_prefetch.images._datasets import Reception, datasets_of, image_datasets_of
from lit_prefetch.images._fusing.loader_fusing import Fusing, FusingSource
from lit_prefetch.images._fusing.wrappers import UNSUITED

# Below this share of the workers' time, decoding is not what a run waits on.
_DECODE_BOUND = 0.3


def _decode_lines(reception: Reception, work: FusionStats) -> list[str]:
    obstacle = reception.obstacle or (None if work.gpu_images else work.recording_obstacle)
    if obstacle is not None:
        return [f"  The CPU decoded all images, because {obstacle}."]
    if reception.receiver is not Receiver.DECODER:
        return []
    on_cpu = work.cpu_images.total()
    if not work.gpu_images and not on_cpu:
        return [
            "  The GPU decoded no image. It needs Pillow images that torchvision turns into tensors, and fuse=True. "
            "Persistent workers that were already running send it none."
        ]
    share = math.floor(100 * work.gpu_images / (work.gpu_images + on_cpu))
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in work.cpu_images.most_common())
    counts = f"  Images decoded on the GPU: {work.gpu_images:,} ({share}%). On the CPU: {on_cpu:,}"
    text = [f"{counts} ({reasons})." if reasons else f"{counts}."]
    for caller, count in work.forcing_calls.most_common(1):
        text.append(f"  The call that most often needed pixels is in {caller}, for {count:,} images.")
    return text


# Below this share of waiting, nothing that a user could change is worth the trouble.
DATA_BOUND = 0.1
# Sending a sample from a worker takes about as long.
_CHEAP_SAMPLE_SECONDS = 50e-6
_NO_CHANGE = "No change needed: "


def innermost(loader: object) -> object:
    """The loader that has the workers and their options. A wrapper, such as timm's, may not pass those on."""
    if hasattr(loader, "num_workers"):
        return loader
    return next(iter(data_loaders(loader)), loader)


def cache_advice(stats: StageStats, loader: object, fusings: Sequence[Fusing], ranks: int = 1) -> str | None:
    if stats.wait_fraction < DATA_BOUND or any(fusing.cache is not None for fusing in fusings):
        return None
    return cache_report.suggestion(stats, innermost(loader), _total(fusings), ranks)


def decode_advice(stats: StageStats, loader: object, source: FusingSource, reception: Reception) -> str | None:
    """For a data-bound run: suggest the option, if it would serve this loader and its workers mostly decode JPEG."""
    if stats.wait_fraction < DATA_BOUND:
        return None
    workers = getattr(innermost(loader), "num_workers", 0)
    work = _total(source.fusings)
    capabilities = source.capabilities()
    seconds = work.record_jpeg_seconds if capabilities.can_send_files else 0.0
    if capabilities.can_record and work.done[Operation.DECODE] and work.done[Operation.TO_FLOATS]:
        seconds += work.decode_seconds
    could_use_gpu = reception.receiver is Receiver.DEVICE and reception.obstacle is None
    if could_use_gpu and seconds > _DECODE_BOUND * max(1, workers) * stats.seconds:
        return "pass decode='gpu', so that the GPU decodes the JPEG files, with the same bytes"
    return None


def advice(
    stats: StageStats,
    loader: object,
    cpus: int,
    overlaps: bool,
    fusings: Sequence[Fusing] = (),
    on_cache: str | None = None,
    on_decode: str | None = None,
) -> str:
    """Return the one change most likely to shorten the wait. It never suggests one that alters the batches.

    ``on_cache`` and ``on_decode`` are what ``cache_advice`` and ``decode_advice`` gave.
    """
    loader = innermost(loader)
    workers = getattr(loader, "num_workers", None)
    images = image_datasets_of(loader)
    work = _total(fusings)
    if stats.first_batch_seconds > stats.wait_seconds / 2 and stats.steps > stats.epochs:
        if stats.epochs == 1:
            return f"{_NO_CHANGE}most of the wait was start-up"
        why = "as most of the wait is at the start of each epoch"
        if (
            getattr(loader, "persistent_workers", True) is not True
            and (workers or overlaps)
            and not _keeps_its_workers(loader)
        ):
            return f"set persistent_workers=True if the dataset does not change between epochs, {why}"
        if not overlaps:
            return f"use PrefetchDataModule with overlap_epochs, {why}"
    if workers is None:
        return "load in parallel: give the dataset to PrefetchDataModule"
    if workers and _are_samples_cheap(stats, work):
        return "set num_workers=0 unless the dataset edits its own data, as workers cost more than such cheap samples"
    if not workers and (_are_samples_cheap(stats, work) or _is_gathered(loader)):
        return f"{_NO_CHANGE}these samples are so cheap that workers would cost more than they save"
    if workers < cpus:
        return f"raise num_workers from {workers} to {cpus}"
    if on_decode is not None:
        return on_decode
    if not all(fusing.enabled for fusing in fusings):
        return "leave fuse on, which gives the same batches sooner if the dataset uses Pillow"
    if (images or work.done or work.declined) and wanted_path() != "pillow" and not cpu_backend().decodes_regions:
        return f"build the whole image kernel, as images went through {cpu_backend().name}"
    return on_cache or "find the slow part with lit_prefetch.diagnose.profile; if it is I/O, use more workers than CPUs"


def _are_samples_cheap(stats: StageStats, work: FusionStats) -> bool:
    """Only the batches in which the wrappers acted were timed."""
    samples_per_batch = stats.samples / max(1, stats.steps)
    timed_samples = samples_per_batch * work.fetches
    return work.seconds < _CHEAP_SAMPLE_SECONDS * timed_samples


def _is_gathered(loader: object) -> bool:
    source = source_of(loader) if isinstance(loader, EpochLoader) else None
    return isinstance(source, CursorSource) and source.only_gathers()


def _keeps_its_workers(loader: object) -> bool:
    """Whether it keeps its workers between epochs unasked, because all its datasets are built in."""
    known = all(dataset_parts.all_parts_have(dataset, BUILT_IN) for dataset in datasets_of(loader))
    return known and getattr(loader, "persistent_workers", None) == "auto"


def _total(fusings: Sequence[Fusing]) -> FusionStats:
    total = FusionStats()
    for fusing in fusings:
        total.add(fusing.stats)
    return total


def _why_nothing_was_fused(loader: object, fusings: Sequence[Fusing], work: FusionStats) -> str:
    if not any(fusing.enabled for fusing in fusings):
        return "fuse=False turns it off"
    if getattr(loader, "num_workers", 0) and not work.fetches and data_loaders(loader):
        if getattr(loader, "persistent_workers", False):
            return "the loader's persistent workers were already running; do not iterate it before the trainer does"
        return "the loader's workers do not run torch's own loop"
    reasons = [reason for reason, _ in work.declined.most_common() if reason != UNSUITED]
    if reasons:
        return reasons[0]
    if work.declined:
        return UNSUITED
    return "the dataset does not use Pillow to crop a JPEG, or to resize or filter an image"


def _fusing_lines(loader: object, fusings: Sequence[Fusing]) -> list[str]:
    work = _total(fusings)
    text = []
    # A decode alone is fused with nothing, and is no faster than Pillow's.
    if any(kind not in (Operation.DECODE, *TENSOR_OPERATIONS) for kind in work.done):
        text.append(f"  Fused, with the number of calls: {work.counts(Operation)}.")
        text += [f"  Not fused: {reason}." for reason in work.declined if reason != UNSUITED]
        text.append(f"  Images went through {cpu_backend().name}.")
    elif image_datasets_of(loader) and all(fusing.enabled for fusing in fusings) and not work.declined:
        text.append(f"  Images went through {cpu_backend().name}.")
    elif fusings:
        text.append(f"  No sample was fused: {_why_nothing_was_fused(loader, fusings, work)}.")
        if counts := work.counts(TENSOR_OPERATIONS):
            text.append(f"  Tensor operations that took one pass: {counts}.")
    return text


def work_done(stats: StageStats, loader: object, fusings: Sequence[Fusing], reception: Reception) -> list[str]:
    """Return the lines on where images were decoded, on what was fused, and on the time that reading ahead saved."""
    work = _total(fusings)
    log.debug("lit_prefetch: %d float images were sent as bytes", work.packed_images)
    text = _decode_lines(reception, work)
    gpu_did_the_rest = work.recorded_calls or (work.gpu_images and not work.cpu_images)
    if work.done or not gpu_did_the_rest:
        text += _fusing_lines(innermost(loader), fusings)
    if stats.hidden_seconds >= 0.1 and not getattr(innermost(loader), "num_workers", 0):
        text.append(f"  Reading ahead hid about {stats.hidden_seconds:,.1f} s of loading behind the steps.")
    return text


def lines(by_rank: list[dict[str, StageStats]], changes: list[str], work: Sequence[str] = ()) -> list[str]:
    trained = {rank: stats["train"] for rank, stats in enumerate(by_rank) if "train" in stats}
    if not any(stats.steps for stats in trained.values()):
        return []
    slowest = max(trained, key=lambda rank: trained[rank].wait_fraction)
    train = trained[slowest]
    val = by_rank[slowest].get("val")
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
        text.append(f"  Requests that were made again after a transient error: {retried}.")
    helps = changes[slowest] if share >= DATA_BOUND else "a faster step, as loading keeps up"
    return [*text, *work, f"  {helps}." if helps.startswith(_NO_CHANGE) else f"  Most likely to help: {helps}."]
