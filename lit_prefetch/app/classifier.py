"""What the command's models share: how they read a batch, and how they train, score and predict."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.utilities import dim_zero_cat


class Outcomes(Metric):
    """Each sample's label and prediction. A confusion matrix would take gigabytes for 20,000 classes."""

    pairs: list[torch.Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("pairs", [], "cat")

    def update(self, labels: torch.Tensor, predicted: torch.Tensor) -> None:
        self.pairs.append(torch.stack([labels.long(), predicted], 1))

    def compute(self) -> torch.Tensor:
        return dim_zero_cat(self.pairs)


class Classifier(LightningModule):
    """Takes ``(images, labels)``, or a dict with ``image`` and ``label``.

    For a dict with a ``prompt`` and no label, a hash of the prompt is the class. A label may be one of the
    names in ``classes``.
    """

    def __init__(self, net: nn.Module, num_classes: int, lr: float, classes: Sequence[str]) -> None:
        super().__init__()
        self.net = net
        self.num_classes = num_classes
        self.lr = lr
        self.classes = list(classes)
        self._numbers = {name: number for number, name in enumerate(classes)}
        # The probability of each class that `predict_step` has given, by batch.
        self.scores: list[torch.Tensor] = []
        # Evaluation fills this if it is set.
        self.outcomes: Outcomes | None = None
        count = max(2, num_classes)
        self.top1 = MulticlassAccuracy(count, average="micro", validate_args=False)
        self.top5 = MulticlassAccuracy(count, top_k=min(5, num_classes), average="micro", validate_args=False)

    def class_name(self, label: int) -> str:
        return self.classes[label] if label < len(self.classes) else str(label)

    def as_floats(self, images: torch.Tensor) -> torch.Tensor:
        return images if images.is_floating_point() else images.to(self.dtype) / 255

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.net(self.as_floats(images).expand(-1, 3, -1, -1))
        return logits

    def _unpack(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if torch.is_tensor(batch):
            raise ValueError("this model needs images with labels; for other data set model._target_=YOUR_MODULE")
        if not isinstance(batch, Mapping):
            images, labels = batch
        elif "label" not in batch:
            images = batch["image"]
            labels = [zlib.crc32(text.encode()) % self.num_classes for text in batch["prompt"]]
        else:
            images = batch["image"]
            labels = batch["label"]
        labels = torch.as_tensor(
            labels if torch.is_tensor(labels) else list(map(self._number, labels)), device=images.device
        )
        # On a GPU this waits for the batch. Without it, a wrong label there is an assertion that names nothing.
        least, most = torch.stack(labels.aminmax()).tolist()
        if least == most == -1:
            raise ValueError("the data has no labels (each is -1); give class folders or a label, or use mode=predict")
        if least == -1:
            raise ValueError("some samples are unlabelled (-1), and this model needs a label for each; remove them")
        if least < 0 or most >= self.num_classes:
            raise ValueError(
                f"label {least if least < 0 else most} is outside the range of model.num_classes={self.num_classes}; "
                "raise that, or shift the labels (data.label_offset for TFRecords)"
            )
        return images, labels

    def _number(self, label: str | int) -> int:
        try:
            return self._numbers[label] if isinstance(label, str) and label in self._numbers else int(label)
        except ValueError:
            raise ValueError(f"the label {label!r} is not among the training data's classes") from None

    def training_loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self(images), labels)

    def training_step(self, batch: Any) -> torch.Tensor:
        images, labels = self._unpack(batch)
        loss = self.training_loss(images, labels)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def _evaluate(self, batch: Any, stage: str) -> None:
        images, labels = self._unpack(batch)
        logits = self(images)
        self.log(f"{stage}_loss", functional.cross_entropy(logits, labels), sync_dist=True, batch_size=len(labels))
        for name, metric in (("top1", self.top1), ("top5", self.top5)):
            metric.update(logits, labels)
            self.log(f"{stage}_{name}", metric, prog_bar=True, batch_size=len(labels))
        if self.outcomes is not None:
            self.outcomes.update(labels, logits.argmax(1))

    def validation_step(self, batch: Any) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any) -> torch.Tensor:
        if isinstance(batch, Mapping):
            images = batch["image"]
        elif torch.is_tensor(batch):
            images = batch
        else:
            images = batch[0]
        logits = self.forward(images)
        self.scores.append(logits.float().softmax(1).amax(1).cpu())
        return logits.argmax(1)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer()
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            return optimizer
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
