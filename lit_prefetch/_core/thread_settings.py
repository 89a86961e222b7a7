"""Carry the settings that a new thread does not inherit over from the thread that starts it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class ThreadSettings:
    """Grad mode, inference mode, autocast, the default device and the current CUDA device, as they are now."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        }
        self._cuda: int | None = None
        if device is not None and device.type == "cuda":
            self._cuda = torch.cuda.current_device() if device.index is None else device.index
        elif torch.cuda.is_initialized() and torch.cuda.current_device() != 0:
            # A new thread is on device 0 anyway. Setting it would make a CUDA context, even in a run on the CPU.
            self._cuda = torch.cuda.current_device()
        self._default_device = torch.get_default_device()

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._cuda is not None:
            torch.cuda.set_device(self._cuda)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            if self._default_device.type != "cpu":
                stack.enter_context(self._default_device)
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield
