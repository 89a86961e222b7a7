"""``check``: read every sample, and list those that fail."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lit_prefetch._loader.combined import CombinedSources
from lit_prefetch._loader.loader import Loader
from lit_prefetch._prefetch.transfer import STAGES
from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.limits import auto_workers
from lit_prefetch._utils.progress import with_progress
from lit_prefetch._utils.traits import THREAD_SAFE
from lit_prefetch.diagnose.sources import has_split, loaders_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule


class BadSample(NamedTuple):
    """A sample that cannot be loaded.

    Attributes:
        split: The split that holds it.
        number: Its index in the dataset, or its position in a stream.
        path: Where it comes from, if the dataset says.
        error: What it raised.
    """

    split: str
    number: int
    path: str | None
    error: str

    def __str__(self) -> str:
        where = f" ({self.path})" if self.path and self.path not in self.error else ""
        return f"{self.split} sample {self.number}{where}: {self.error}"


class _Errors:
    """A dataset whose items are the errors of another's samples, or ``None``."""

    def __init__(self, dataset: Indexed) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> str | None:
        try:
            self._dataset[index]
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None


def _datasets(loader: object) -> Iterator[Any]:
    if isinstance(loader, CombinedSources):
        for source in loader.sources.values():
            yield from _datasets(source)
    elif isinstance(loader, Loader):
        yield from loader.dataset.values() if isinstance(loader.dataset, Mapping) else [loader.dataset]
    else:
        dataset = getattr(loader, "dataset", None)
        yield loader if dataset is None else dataset


def _errors(dataset: Any) -> Iterator[str | None]:
    if dataset_parts.is_stream(dataset):
        try:
            yield from (None for _ in dataset)
        except Exception as error:
            yield f"{type(error).__name__}: {error} (a stream cannot be read past an error)"
        return
    kind = "thread" if dataset_parts.all_parts_have(dataset, THREAD_SAFE) else "process"
    options: dict[str, Any] = {"num_workers": auto_workers(), "worker_type": kind, "rank": 0, "world_size": 1}
    init = next(iter(dataset_parts.hooks(dataset, "worker_init_fn")), None)
    with Loader(_Errors(dataset), 32, collate_fn=list, worker_init_fn=init, seed=0, **options) as loader:
        for batch in loader:
            yield from batch


def check(
    datamodule: "LightningDataModule", *, splits: Sequence[str] | None = None, progress: bool = True
) -> list[BadSample]:
    """Load every sample of ``splits``, by default all that there are, and return those that raise.

    Args:
        datamodule: Any LightningDataModule.
        splits: Some of train, val, test and predict.
        progress: Whether to show progress.
    """
    if splits is None:
        datamodule.prepare_data()
        splits = [split for split in STAGES if has_split(datamodule, split)]
    bad: list[BadSample] = []
    seen: list[Any] = []
    for split in splits:
        for dataset in (dataset for loader in loaders_of(datamodule, split) for dataset in _datasets(loader)):
            if not any(dataset is other for other in seen):
                seen.append(dataset)
                total = None if dataset_parts.is_stream(dataset) else len(dataset)
                errors = with_progress(_errors(dataset), f"Checking {split}", total) if progress else _errors(dataset)
                for index, error in enumerate(errors):
                    if error is not None:
                        bad.append(BadSample(split, index, dataset_parts.sample_path(dataset, index), error))
    return bad
