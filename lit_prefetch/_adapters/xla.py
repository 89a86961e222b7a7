"""PyTorch/XLA's loaders."""

from lit_prefetch._adapters.classes import has_base_from


def is_device_loader(loader: object) -> bool:
    """Whether this is one of XLA's loaders, which read ahead by themselves.

    Their ``next`` ends the device's step, which only the loop's thread may do.
    """
    return has_base_from(loader, "torch_xla")
