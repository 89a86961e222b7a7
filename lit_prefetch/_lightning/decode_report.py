"""What the report says about ``decode="gpu"``: what each side decoded, or that the option would help."""

from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._prefetch.source import BatchSource
from lit_prefetch._prefetch.stats import StageStats
from lit_prefetch.images._context import FusionStats
from lit_prefetch.images._reception import Reception

# Below this share of the workers' time, decoding is not what a run waits on.
_DECODE_BOUND = 0.3


def lines(reception: Reception, work: FusionStats) -> list[str]:
    if reception.obstacle is not None:
        return [f"  The CPU decoded all images, because {reception.obstacle}."]
    if reception.receiver is not Receiver.DECODER:
        return []
    if not work.gpu_images and not work.cpu_images:
        return ["  The GPU decoded no image. Persistent workers that were already running do not send it their files."]
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in work.cpu_images.most_common())
    counts = f"  Images decoded on the GPU: {work.gpu_images:,}. On the CPU: {work.cpu_images.total():,}"
    return [f"{counts} ({reasons})." if reasons else f"{counts}."]


def suggestion(
    stats: StageStats, workers: int, source: BatchSource, reception: Reception, work: FusionStats
) -> str | None:
    """For a data-bound run: suggest the option, if it would serve this loader and its workers mostly decode JPEG."""
    is_decode_bound = work.record_jpeg_seconds > _DECODE_BOUND * max(1, workers) * stats.seconds
    could_use_gpu = reception.receiver is Receiver.DEVICE and reception.obstacle is None
    if could_use_gpu and is_decode_bound and source.capabilities().can_send_files:
        return "pass decode='gpu', so that the GPU decodes the JPEG files, with the same bytes"
    return None
