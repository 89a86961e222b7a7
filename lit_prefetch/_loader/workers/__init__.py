"""Load the samples of a batch: inline, on threads or in processes."""
