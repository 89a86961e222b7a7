"""Write predictions, as a torch file and as a CSV beside it."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from lit_prefetch._core import dataset_parts
from lit_prefetch._storage import files
from lit_prefetch.app.model import ConvNet


def _as_text(cell: object) -> object:
    """Put a quote before any text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _path_of(dataset: object, index: int) -> str:
    part, number = dataset_parts.locate(dataset, index)
    return str(part.sample_path(number)) if hasattr(part, "sample_path") else ""


class PredictionSaver(BasePredictionWriter):
    """Writes each rank's predictions, from the process that made them."""

    def __init__(self, path: str) -> None:
        super().__init__("epoch")
        self._path = Path(path).absolute()

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: object, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        path = files.for_rank(self._path, trainer.global_rank)
        batches = batch_indices[0] if batch_indices else []
        indices = [index for batch in batches for index in batch]
        dataset = getattr(trainer.predict_dataloaders, "dataset", None)
        columns: dict[str, list[Any]] = {"paths": [_path_of(dataset, index) for index in indices]}
        # What another module's predictions mean is not for us to guess.
        if isinstance(pl_module, ConvNet) and all(map(torch.is_tensor, predictions)):
            labels = [label for batch in predictions for label in batch.tolist()]
            names = pl_module.classes
            columns["classes"] = [names[label] if label < len(names) else str(label) for label in labels]
            scores = pl_module.scores[: len(predictions)]  # Without a last step that was padding.
            columns["scores"] = [round(score, 6) for batch in scores for score in batch.tolist()]
            columns["paths"] = columns["paths"] or [""] * len(labels)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"predictions": predictions, "indices": batches, **columns}, path)
        print(f"Wrote {path}")
        if "scores" in columns:
            table = path.with_name(f"{path.name}.csv") if path.suffix == ".csv" else path.with_suffix(".csv")
            with open(table, "w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
                rows = (map(_as_text, row) for row in zip(*columns.values(), strict=True))
                csv.writer(file).writerows([("path", "class", "score"), *rows])
            print(f"Wrote {table}")
