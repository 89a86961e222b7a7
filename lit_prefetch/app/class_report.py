"""What ``validate`` and ``test`` write: the accuracy of each class, and a confusion matrix as a picture."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image, ImageDraw

from lit_prefetch._utils import fonts
from lit_prefetch.app.classifier import Classifier, Outcomes
from lit_prefetch.app.spreadsheet import write_csv

_MAX_DRAWN = 40
_MAX_PRINTED = 20
_LONGEST_NAME = 28
_GAP = 8
_LINE = 24
_FULL = (31, 90, 160)
# How many samples there are of each pair of a label and a prediction.
Confusions = Mapping[tuple[int, int], int]


def _totals(confusions: Confusions) -> Counter[int]:
    totals: Counter[int] = Counter()
    for (label, _), count in confusions.items():
        totals[label] += count
    return totals


def _classes_to_draw(confusions: Confusions) -> list[int]:
    """Those that occur, or of too many the ones that are most often part of a mistake."""
    mistakes: Counter[int] = Counter()
    for pair, count in confusions.items():
        for label in pair:
            mistakes[label] += 0 if pair[0] == pair[1] else count
    return sorted(label for label, _ in mistakes.most_common(_MAX_DRAWN))


def draw_confusions(confusions: Confusions, name_of: Callable[[int], str]) -> Image.Image:
    """A cell holds its count, and its shade is its share of the row."""
    labels = _classes_to_draw(confusions)
    totals = _totals(confusions)
    font = fonts.font(14)
    # The number tells classes apart whose names are cut, or have letters that the font lacks.
    names = [f"{label}: {' '.join(name_of(label).split())[:_LONGEST_NAME]}" for label in labels]
    title = "Rows: true class. Columns: predicted class."
    occurring = len({label for pair in confusions for label in pair})
    if occurring > len(labels):
        title += f" These are the {len(labels)} most confused of {occurring} classes."
    cell = max(40, int(font.getlength(str(max(confusions.values())))) + _GAP)
    margin = int(max(map(font.getlength, names))) + 2 * _GAP
    side = cell * len(labels)

    # The names of the rows, turned, are those of the columns.
    strip = Image.new("RGB", (margin, side), "white")
    for place, name in enumerate(names):
        ImageDraw.Draw(strip).text((_GAP, (place + 0.5) * cell), name, "black", font, anchor="lm")
    top = _LINE + margin
    width = max(margin + side, int(font.getlength(title)) + _GAP) + _GAP
    picture = Image.new("RGB", (width, top + side + _GAP), "white")
    picture.paste(strip, (0, top))
    picture.paste(strip.transpose(Image.Transpose.ROTATE_90), (margin, _LINE))
    pen = ImageDraw.Draw(picture)
    pen.text((_GAP, _GAP), title, "black", font)
    for row, label in enumerate(labels):
        for column, predicted in enumerate(labels):
            count = confusions.get((label, predicted), 0)
            share = count / max(1, totals[label])
            x = margin + column * cell
            y = top + row * cell
            shade = tuple(round(255 + share * (full - 255)) for full in _FULL)
            pen.rectangle((x, y, x + cell, y + cell), shade, "lightgrey")
            if count:
                pen.text((x + cell / 2, y + cell / 2), str(count), "white" if share > 0.5 else "black", font, "mm")
    return picture


class ClassReport(Callback):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pl_module.outcomes = Outcomes()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Classifier) and pl_module.outcomes is not None
        if not pl_module.outcomes.update_called:  # A user's subclass has a step of its own.
            return
        pairs = pl_module.outcomes.compute()  # A collective.
        if trainer.is_global_zero:
            self._write(Counter(map(tuple, pairs.tolist())), pl_module)

    on_test_end = on_validation_end

    def _write(self, confusions: Confusions, model: Classifier) -> None:
        totals = _totals(confusions)
        correct = {label: confusions.get((label, label), 0) for label in totals}
        accuracy = {label: correct[label] / totals[label] for label in totals}
        print("Accuracy by class, the lowest first:")
        for label in sorted(accuracy, key=lambda label: (accuracy[label], label))[:_MAX_PRINTED]:
            print(f"  {accuracy[label]:.4f}  {model.class_name(label)} ({correct[label]} of {totals[label]})")

        rows = []
        for label in sorted({*totals, *range(len(model.classes))}):
            share = round(accuracy[label], 6) if label in accuracy else None
            rows.append((label, model.class_name(label), totals[label], correct.get(label, 0), share))
        self._folder.mkdir(parents=True, exist_ok=True)
        write_csv(self._folder / "class_accuracy.csv", ("label", "class", "images", "correct", "accuracy"), rows)
        picture = self._folder / "confusion_matrix.png"
        draw_confusions(confusions, model.class_name).save(picture)
        print(f"Wrote {picture}")
