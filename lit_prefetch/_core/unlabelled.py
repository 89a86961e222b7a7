"""The label of a sample that has none."""

from collections.abc import Collection

UNLABELLED = -1


def has_unlabelled(labels: Collection[float]) -> bool:
    """Whether -1 stands for "no label" among these different labels: it is alone, or the others start at 0."""
    others = [label for label in labels if label != UNLABELLED]
    return UNLABELLED in labels and min(others, default=0) == 0
