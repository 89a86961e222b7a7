"""Write predictions: as a torch file for each rank, and as one CSV file for all."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from lit_prefetch._lightning.feeding.proxy import unwrap
from lit_prefetch._loader.dataset_source import DatasetSource
from lit_prefetch._loader.epochs import source_of
from lit_prefetch._loader.loader import Loader
from lit_prefetch._utils import dataset_parts, files, ranks
from lit_prefetch._utils.errors import DataError, log
from lit_prefetch._utils.urls import shown
from lit_prefetch.app.classifier import Classifier
from lit_prefetch.app.spreadsheet import write_csv

# A spreadsheet has 16,384 columns.
_MAX_VALUES = 16_000
_MAX_NAMED = 20
Columns = dict[str, list[Any]]


class _Row(NamedTuple):
    # The sample's index, if the loader has indices.
    sample: int | None
    cells: dict[str, Any]


def _fields(output: object, size: int | None, name: str = "") -> Iterator[tuple[str, object]]:
    """Yield the parts of a step's output that are no dict or tuple, with a column name for each."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping):
        for key, value in output.items():
            yield from _fields(value, size, f"{name}_{key}" if name else str(key))
    elif isinstance(output, tuple | list) and not _is_one_for_each_sample(output, size):
        for number, value in enumerate(output):
            yield from _fields(value, size, f"{name or 'prediction'}_{number}")
    else:
        yield name or "prediction", output


def _is_one_for_each_sample(values: Sequence[Any], size: int | None) -> bool:
    """A tuple of tensors is a step's several results, even if there are as many as samples."""
    are_results = isinstance(values, tuple) and any(getattr(value, "ndim", 0) for value in values)
    return size in (None, len(values)) and not are_results


def _plain(value: object) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _columns_of(name: str, field: Any, size: int | None) -> Columns | None:
    """Return a column for each of a sample's values, or ``None`` unless each sample has one value or one vector."""
    shape = getattr(field, "shape", ())
    if len(shape) > 2 or max(shape[1:], default=0) > _MAX_VALUES:
        return None
    values = _plain(field)
    if size == 1 and not isinstance(values, list):  # As `squeeze()` leaves a last batch of one sample.
        values = [values]
    if not isinstance(values, list) or size not in (None, len(values)):
        return None
    if all(isinstance(value, str | int | float) for value in values):
        return {name: values}
    if len(shape) == 2:
        return {f"{name}_{number}": list(column) for number, column in enumerate(zip(*values, strict=True))}
    return None


def _own_models_columns(predictions: Sequence[Any], batches: Sequence[Sequence[int]]) -> Columns:
    """The values are written as they are: what they mean is not for us to guess."""
    columns: Columns = {}
    left_out = set()
    for number, output in enumerate(predictions):
        size = len(batches[number]) if batches else None
        for name, field in _fields(output, size):
            found = _columns_of(name, field, size)
            if found is None:
                left_out.add(name)
            for column, values in (found or {}).items():
                columns.setdefault(column, []).extend(values)
    count = sum(map(len, batches)) or max(map(len, columns.values()), default=0)
    left_out.update(name for name, values in columns.items() if len(values) != count)
    if left_out:
        log.warning(
            "The CSV file leaves out %s: predict_step gave no number, text or vector for each sample there.",
            ", ".join(sorted(left_out)[:5]),
        )
    # The sample's own path has the column `path`.
    return {
        "prediction_path" if name == "path" else name: values
        for name, values in columns.items()
        if name not in left_out
    }


def _source_of(trainer: Trainer) -> DatasetSource | None:
    """Return the source of the one ``Loader`` that is predicted from, if its samples have indices."""
    loader = trainer.predict_dataloaders
    if not isinstance(loader, Loader) or dataset_parts.is_stream(loader.dataset):
        return None
    return cast(DatasetSource, source_of(unwrap(loader)))


class PredictionSaver(BasePredictionWriter):
    def __init__(self, path: str) -> None:
        super().__init__("epoch")
        self._path = Path(path).absolute()
        self._failures_path = self._path.with_name(f"{self._path.stem}.failed.csv")

    def on_predict_start(self, trainer: Trainer, pl_module: object) -> None:
        source = _source_of(trainer)
        if source is not None:
            source.settings.replaces_any_sample = True
        if trainer.is_global_zero:
            self._failures_path.unlink(missing_ok=True)

    def raise_for_failures(self) -> None:
        """Call after the run. It goes by the file, as spawned ranks cannot change this object."""
        if self._failures_path.exists():
            raise DataError(f"some samples have no prediction, as they cannot be read; see {self._failures_path}")

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: object, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        batches = batch_indices[0] if batch_indices else []
        indices = [index for batch in batches for index in batch]
        dataset = getattr(trainer.predict_dataloaders, "dataset", None)
        paths = [shown(dataset_parts.sample_path(dataset, index) or "") for index in indices]
        stored: dict[str, Any] = {"predictions": predictions, "indices": batches, "paths": paths}
        columns = None
        if isinstance(pl_module, Classifier) and type(pl_module).predict_step is Classifier.predict_step:
            scores = pl_module.scores[: len(predictions)]  # Without a last step that was padding.
            stored["classes"] = [pl_module.class_name(label) for batch in predictions for label in batch.tolist()]
            stored["scores"] = [round(score, 6) for batch in scores for score in batch.tolist()]
            stored["paths"] = paths or [""] * len(stored["classes"])
            columns = {"class": stored["classes"], "score": stored["scores"]}

        path = files.for_rank(self._path, trainer.global_rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(stored, path)
        print(f"Wrote {path}")

        if len(trainer.num_predict_batches) > 1:
            log.warning("There is no CSV file, as data.predict has several datasets.")
            return
        if columns is None:
            columns = _own_models_columns(predictions, batches if indices else [])
        rows = _rows(indices, paths, columns)
        source = _source_of(trainer)
        failures = {} if source is None else {bad.sample_index: bad.reason for bad in source.bad_samples.values()}
        if trainer.world_size > 1:
            parts = ranks.gather_through_store("lit_prefetch/rows", (rows, failures))
            rows = [row for part, _ in parts for row in part]
            failures = {index: reason for _, part in parts for index, reason in part.items()}
        if not trainer.is_global_zero:
            return
        if failures:  # Another sample stood in for each, and has two rows.
            rows = list({row.sample: row for row in rows}.values())
            self._write_failures(dataset, failures)
        self._write_table(rows)

    def _write_failures(self, dataset: object, failures: dict[int, str]) -> None:
        rows = [(shown(dataset_parts.sample_path(dataset, index) or ""), failures[index]) for index in sorted(failures)]
        for _, reason in rows[:_MAX_NAMED]:
            print(f"No prediction: {reason}")
        write_csv(self._failures_path, ("path", "error"), rows)

    def _write_table(self, rows: list[_Row]) -> None:
        if all(row.sample is not None for row in rows):
            rows.sort(key=lambda row: row.sample or 0)
        header = list(dict.fromkeys(["path", *(name for row in rows for name in row.cells)]))
        path = self._path
        table = path.with_name(f"{path.name}.csv") if path.suffix == ".csv" else path.with_suffix(".csv")
        write_csv(table, header, ([row.cells.get(name, "") for name in header] for row in rows))


def _rows(indices: Sequence[Any], paths: list[str], columns: Columns) -> list[_Row]:
    if paths:
        columns = {"path": paths, **columns}
    rows = []
    for number, cells in enumerate(zip(*columns.values(), strict=True)):
        index = indices[number] if indices else None
        rows.append(_Row(index if isinstance(index, int) else None, dict(zip(columns, cells, strict=True))))
    return rows
