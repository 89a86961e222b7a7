"""torchdata's ``StatefulDataLoader``."""

# It has its own copy of torch's worker loop, under the same function name.
WORKER_MODULE = "torchdata.stateful_dataloader.worker"
