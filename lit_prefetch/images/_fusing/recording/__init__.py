"""Under ``decode="gpu"``, a worker process records augmentations and conversions in place of running them."""
