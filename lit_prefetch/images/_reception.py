"""Choose where a loader's images are decoded."""

from typing import NamedTuple

import torch

from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._prefetch.source import BatchSource
from lit_prefetch.images._backends.gpu import NO_GPU, gpu_backend, may_have_backend


class Reception(NamedTuple):
    receiver: Receiver
    # Why the GPU does not decode, though that was asked for.
    obstacle: str | None = None

    def message(self) -> str:
        return f"lit_prefetch: decode='gpu' is not in use, because {self.obstacle}. The CPU gives the same pixels."


def check_decode(decode: object) -> str:
    name = decode.strip().lower() if isinstance(decode, str) else None
    if name not in ("cpu", "gpu"):
        raise ValueError(f"decode must be 'cpu' or 'gpu', not {decode!r}")
    return name


def _obstacle(source: BatchSource, device: torch.device, moves_early: bool) -> str | None:
    if not may_have_backend(device):
        return NO_GPU
    if not moves_early:
        return "Lightning or a hook takes each batch on the host (transfer=False, a transfer hook or dataloader_iter)"
    if not source.capabilities().can_send_files:
        return (
            f"{source.name} needs pixels as it loads. The option serves lit_prefetch's image datasets, with its crops "
            "or an ImageTransform, and the default collation"
        )
    backend = gpu_backend(device)
    return backend if isinstance(backend, str) else None


def choose_reception(source: BatchSource, device: torch.device, decode: str, moves_early: bool = True) -> Reception:
    """``moves_early`` says whether our transfer is the first to get each batch. This may compile the GPU's kernels."""
    obstacle = None
    if decode == "gpu":
        obstacle = _obstacle(source, device, moves_early)
        if obstacle is None:
            return Reception(Receiver.DECODER)
    return Reception(Receiver.DEVICE if moves_early and device.type == "cuda" else Receiver.HOST, obstacle)
