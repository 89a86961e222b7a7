"""The report's lines on what was done to load the samples."""

import math

from lit_prefetch._adapters import phases
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._report.advice import Loading
from lit_prefetch._report.stats import StageStats
from lit_prefetch._user_loader.fusing import data_loaders
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.profiler import REST, SampleTimes
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._context import TENSOR_OPERATIONS, FusionStats, Operation
from lit_prefetch.images._datasets import Reception, image_datasets_of
from lit_prefetch.images._fusing.wrappers import UNSUITED

_SMALLEST_SHARE = 0.02
_WORDS = {
    phases.READ: "reading",
    phases.DECODE: "decoding",
    phases.RESIZE: "resizing",
    phases.DECODE_AND_RESIZE: "decoding and resizing",
    phases.COLLATE: "collation",
    phases.FROM_CACHE: "copying from the cache",
    REST: "the dataset's own code",
}


def time_lines(times: SampleTimes) -> list[str]:
    shares = sorted(times.shares().items(), key=lambda entry: -entry[1])
    parts = [f"{_WORDS.get(phase, phase)} {share:.0%}" for phase, share in shares if share >= _SMALLEST_SHARE]
    listed = ", ".join(parts).replace(phases.DECODE_WITH, "decoding with ")
    return [f"  A sample's time goes to: {listed}."] if parts else []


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


def _why_nothing_was_fused(loading: Loading, work: FusionStats) -> str | None:
    """Return ``None`` if there was nothing to fuse."""
    loader = loading.loader
    if not any(fusing.enabled for fusing in loading.fusings):
        return "fuse=False turns it off"
    if loading.workers and not work.fetches and data_loaders(loader):
        if getattr(loader, "persistent_workers", False):
            return "the loader's persistent workers were already running; do not iterate it before the run does"
        return "the loader's workers do not run torch's own loop"
    reasons = [reason for reason, _ in work.declined.most_common() if reason != UNSUITED]
    return next(iter(reasons or work.declined), None)


def _fusing_lines(loading: Loading, work: FusionStats) -> list[str]:
    # A decode alone is fused with nothing, and is no faster than Pillow's.
    if any(kind not in (Operation.DECODE, *TENSOR_OPERATIONS) for kind in work.done):
        return [
            f"  Image operations that ran faster: {work.counts(Operation)}.",
            *(f"  Left to Pillow: {reason}." for reason in work.declined if reason != UNSUITED),
            f"  Images went through {cpu_backend().name}.",
        ]
    if image_datasets_of(loading.loader) and all(fusing.enabled for fusing in loading.fusings) and not work.declined:
        return [f"  Images went through {cpu_backend().name}."]
    reason = _why_nothing_was_fused(loading, work) if loading.fusings else None
    return [] if reason is None else [f"  No image operation ran faster: {reason}."]


def work_lines(stats: StageStats, loading: Loading) -> list[str]:
    """Return the lines on where images were decoded, on what was fused, and on the time that reading ahead saved."""
    work = loading.work()
    log.debug("lit_prefetch: %d float images were sent as bytes", work.packed_images)
    text = _decode_lines(loading.reception, work)
    gpu_did_the_rest = work.recorded_calls or (work.gpu_images and not work.cpu_images)
    if work.done or not gpu_did_the_rest:
        text += _fusing_lines(loading, work)
    if stats.hidden_seconds >= 0.1 and not loading.workers:
        text.append(f"  Reading ahead hid about {stats.hidden_seconds:,.1f} s of loading behind the steps.")
    return text
