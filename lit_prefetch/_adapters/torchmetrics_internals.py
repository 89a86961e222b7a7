"""The state of a torchmetrics ``Metric``. Lightning's accumulators for ``self.log`` are metrics too."""

from typing import Any


def metric_defaults(metric: Any) -> dict[str, Any]:
    """Return the first value of each of the metric's states, by name."""
    return dict(metric._defaults)
