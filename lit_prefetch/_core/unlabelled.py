"""The label of a sample that has none."""

UNLABELLED = -1
