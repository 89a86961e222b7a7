"""PyTorch Geometric's batches."""


def graph_count(batch: object) -> int | None:
    """Return the number of samples in a batch of graphs, whose tensors have a row for each node or edge."""
    count = getattr(batch, "num_graphs", None)
    return count if isinstance(count, int) else None
