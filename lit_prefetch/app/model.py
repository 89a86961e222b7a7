"""The demo model: a small convnet that classifies any images."""

from collections.abc import Sequence

from torch import nn

from lit_prefetch.app.classifier import Classifier


class ConvNet(Classifier):
    def __init__(
        self, num_classes: int = 1000, width: int = 16, lr: float = 0.01, *, classes: Sequence[str] = ()
    ) -> None:
        layers: list[nn.Module] = []
        for before, after in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
            layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, num_classes))
        super().__init__(net, num_classes, lr, classes)
        self.save_hyperparameters()
