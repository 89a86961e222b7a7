"""The one change that is most likely to shorten a stage's wait. None alters which samples a batch has.

The suite `advice` of `make bench` follows each piece, and times the result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lit_prefetch._adapters import phases
from lit_prefetch._loader.cursor_source import CursorSource
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._report import cache_use
from lit_prefetch._report.stats import StageStats
from lit_prefetch._user_loader.fusing import data_loaders
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.limits import auto_workers
from lit_prefetch._utils.profiler import REST, SampleTimes
from lit_prefetch._utils.traits import BUILT_IN
from lit_prefetch.images._backends.cpu import cpu_backend, wanted_path
from lit_prefetch.images._context import FusionStats, Operation
from lit_prefetch.images._datasets import Reception, datasets_of, image_datasets_of
from lit_prefetch.images._fusing.loader_fusing import Fusing, FusingSource

NO_CHANGE = "No change needed: "
# Below this share of the workers' time, decoding is not what a run waits on.
_DECODE_BOUND = 0.3
# Sending a sample from a worker takes about as long.
_CHEAP_SAMPLE_SECONDS = 50e-6
# Workers that keep less than this share of the CPUs busy are waiting for something else.
_MOSTLY_IDLE = 0.3
_MAX_WORKERS = 64
_IMAGE_DECODING = (phases.DECODE, phases.DECODE_AND_RESIZE)


@dataclass
class Loading:
    """How a stage's batches are loaded."""

    loader: object
    source: FusingSource
    reception: Reception
    ranks: int = 1
    local_ranks: int | None = None
    # Whether the next epoch is loaded early, and whether there are any later passes.
    overlaps: bool = False
    repeats: bool = True

    def __post_init__(self) -> None:
        if not hasattr(self.loader, "num_workers"):  # A wrapper, such as timm's, may not pass on the workers' options.
            self.loader = next(iter(data_loaders(self.loader)), self.loader)

    @property
    def fusings(self) -> Sequence[Fusing]:
        return self.source.fusings

    @property
    def workers(self) -> int:
        return getattr(self.loader, "num_workers", 0)

    def work(self) -> FusionStats:
        total = FusionStats()
        for fusing in self.fusings:
            total.add(fusing.stats)
        return total

    def sample_times(self) -> SampleTimes:
        total = SampleTimes()
        for fusing in self.fusings:
            total.add(fusing.sample_times())
        return total


def advice(stats: StageStats, loading: Loading) -> str:
    work = loading.work()
    times = loading.sample_times()
    return (
        _on_start_up(stats, loading)
        or _on_workers(stats, loading, work, times)
        or _on_slow_code(loading, times, only_steps=True)
        or decode_advice(stats, loading)
        or _on_fusing(loading, work)
        or cache_advice(stats, loading)
        or _on_slow_code(loading, times, only_steps=False)
        or "find the slow part with lit_prefetch.diagnose.profile"
    )


def _on_start_up(stats: StageStats, loading: Loading) -> str | None:
    if stats.first_batch_seconds <= stats.wait_seconds / 2:
        return None
    if stats.epochs == 1:
        return f"{NO_CHANGE}most of the wait was start-up" if stats.steps > 1 else None
    persistent = getattr(loading.loader, "persistent_workers", True)
    # Our loaders keep their workers unasked if all their datasets are built in.
    is_built_in = all(dataset_parts.all_parts_have(dataset, BUILT_IN) for dataset in datasets_of(loading.loader))
    if persistent is True or (persistent == "auto" and is_built_in) or not (loading.workers or loading.overlaps):
        return None
    return (
        "set persistent_workers=True if the dataset does not change between epochs, "
        "as most of the wait is at the start of each epoch"
    )


def _on_workers(stats: StageStats, loading: Loading, work: FusionStats, times: SampleTimes) -> str | None:
    if not hasattr(loading.loader, "num_workers"):
        return "load in parallel: give the dataset to a DataLoader with num_workers"
    workers = loading.workers
    capabilities = loading.source.capabilities()
    cpus = auto_workers(loading.local_ranks)
    # Only the batches in which the wrappers acted were timed.
    timed_samples = stats.samples / max(1, stats.steps) * work.fetches
    are_cheap = work.seconds < _CHEAP_SAMPLE_SECONDS * timed_samples
    if workers and are_cheap:
        return "set num_workers=0 unless the dataset edits its own data, as workers cost more than such cheap samples"
    if not workers and (are_cheap or (isinstance(loading.source, CursorSource) and loading.source.only_gathers())):
        return f"{NO_CHANGE}these samples are so cheap that workers would cost more than they save"
    is_users_stream = capabilities.is_stream and not capabilities.has_cursor
    condition = ", if the dataset gives each worker its own samples" if is_users_stream else ""
    if workers < cpus:
        return f"raise num_workers from {workers} to {cpus}{condition}"
    busy_share = 1 - times.idle_seconds / times.total if times.total else 1.0
    # Threads may also be waiting for the GIL.
    usable_cpus = cpus if capabilities.has_processes else 1
    if workers < _MAX_WORKERS and workers * busy_share < _MOSTLY_IDLE * usable_cpus:
        wanted = min(_MAX_WORKERS, workers * min(4, math.ceil(1 / (1.01 - stats.wait_fraction))))
        return f"raise num_workers from {workers} to {wanted}{condition}, as the workers mostly wait"
    return None


def _on_slow_code(loading: Loading, times: SampleTimes, only_steps: bool) -> str | None:
    shares = times.shares()
    if not shares:
        return None
    phase = max(shares, key=shares.__getitem__)
    takes = f"takes {shares[phase]:.0%} of a sample's time"
    if phase in times.steps and shares[phase] > _decoding_share(times):
        return f"speed up {phase}, which {takes}, or run it on whole batches in a device_transform"
    if only_steps:
        return None
    if phase == phases.COLLATE:
        return f"return smaller samples, such as bytes in place of floats, as collation {takes}"
    has_cache = any(fusing.cache is not None for fusing in loading.fusings)
    if phase in (*_IMAGE_DECODING, phases.RESIZE, phases.FROM_CACHE):
        if phase in _IMAGE_DECODING and loading.repeats and not has_cache:
            return f"pass cache='auto', as decoding {takes}"
        return "give each rank more CPUs and workers, as they are all busy"
    is_loading = phase == phases.READ or phase.startswith(phases.DECODE_WITH)
    code = "loading the files" if is_loading else "the dataset's own code" if phase == REST else phase
    if not loading.repeats:
        return f"speed up {code}, which {takes}"
    option = "" if has_cache else " and pass cache='auto'"
    return f"put the part that never changes under @lit_prefetch.cached{option}, as {code} {takes}"


def _decoding_share(times: SampleTimes) -> float:
    shares = times.shares()
    return sum(shares.get(phase, 0.0) for phase in _IMAGE_DECODING)


def decode_advice(stats: StageStats, loading: Loading) -> str | None:
    """Suggest the option if it would serve this loader, and its workers mostly decode JPEG."""
    work = loading.work()
    capabilities = loading.source.capabilities()
    seconds = work.record_jpeg_seconds if capabilities.can_send_files else 0.0
    if capabilities.can_record and work.done[Operation.DECODE] and work.done[Operation.TO_FLOATS]:
        seconds += work.decode_seconds
    could_use_gpu = loading.reception.receiver is Receiver.DEVICE and loading.reception.obstacle is None
    if could_use_gpu and seconds > _DECODE_BOUND * max(1, loading.workers) * stats.seconds:
        return "pass decode='gpu', so that the GPU decodes the JPEG files, with the same bytes"
    return None


def _on_fusing(loading: Loading, work: FusionStats) -> str | None:
    if not all(fusing.enabled for fusing in loading.fusings):
        return "leave fuse on, which gives the same batches sooner if the dataset uses Pillow"
    has_images = image_datasets_of(loading.loader) or work.done or work.declined
    if has_images and wanted_path() != "pillow" and not cpu_backend().decodes_regions:
        return f"build the whole image kernel, as images went through {cpu_backend().name}"
    return None


def cache_advice(stats: StageStats, loading: Loading) -> str | None:
    times = loading.sample_times()
    if not loading.repeats or any(fusing.cache is not None for fusing in loading.fusings):
        return None
    if times.total and _decoding_share(times) < _DECODE_BOUND:
        return None
    return cache_use.suggestion(stats, loading.loader, loading.work(), loading.ranks)
