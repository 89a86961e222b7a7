"""Start the Triton backend, once for each device of a process, if it runs there and passes its self-check."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import torch

from lit_prefetch._prefetch.cuda import on_device
from lit_prefetch.images._backends import self_check, step_check
from lit_prefetch.images._plan import Plan, plan_of_views
from lit_prefetch.images.view import View

if TYPE_CHECKING:
    from lit_prefetch.images._backends.triton.backend import TritonBackend

T = TypeVar("T")

NO_GPU = "this run has no NVIDIA GPU"


def _is_interpreted() -> bool:
    """Whether Triton runs its kernels in Python, which it can do for the CPU's tensors too."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def self_check_plans() -> list[Plan]:
    """These reach every kernel, so that none is compiled later, beside a step."""
    pixels = self_check.noise()
    whole = self_check.jpeg(pixels, quality=50, subsampling="4:2:2", restart_marker_blocks=2)
    plans = [self_check.probe_plan(whole, first_filter=1)]
    corner = pixels[:35, :35]
    view = View(1, 2, 33, 32, (21, 40), (20, 37), flip=True, interpolation="bicubic", upside_down=True)
    for orientation, file in (
        (3, self_check.jpeg(corner, subsampling="4:4:4", optimize=True)),
        (6, self_check.jpeg(corner, subsampling="4:2:0")),
        (8, self_check.jpeg(corner[..., 0])),
    ):
        plans.append(plan_of_views(file, (35, 35), orientation, 1, [view]))
    return plans


def _checked(device: torch.device, check: Callable[[], T]) -> T | str:
    """Return the result of a self-check, or why it failed."""
    try:
        with on_device(device):
            return check()
    except self_check.Differs as error:
        return f"its self-check failed: {error}"
    except Exception as error:
        # The cause is the last line of a compiler's message.
        cause = str(error).strip().rpartition("\n")[2]
        return f"Triton does not work here ({type(error).__name__}: {cause})"


@cache
def _started(device: torch.device, is_interpreted: bool) -> TritonBackend | str:
    def start() -> TritonBackend:
        from lit_prefetch.images._backends.triton.backend import FOR_INTERPRETER, TritonBackend, Tuning

        backend = TritonBackend(device, self_check.pass_order(), FOR_INTERPRETER if is_interpreted else Tuning())
        self_check.check(backend.run, self_check_plans())
        return backend

    return _checked(device, start)


@cache
def gpu_steps(backend: TritonBackend) -> frozenset[str] | str:
    """Return the kinds of step that the backend may run, or why it can finish no row. This compiles more kernels."""
    return _checked(backend.device, lambda: step_check.exact_kinds(backend.finish, backend.device))


def may_have_backend(device: torch.device) -> bool:
    if device.type == "cuda":
        # The kernels' barriers were made for NVIDIA's warps, and a self-check does not show a race.
        return torch.version.hip is None
    return device.type == "cpu" and _is_interpreted()


def gpu_backend(device: torch.device) -> TritonBackend | str:
    """Return the device's backend, or why it has none. The first call compiles the kernels."""
    return _started(device, _is_interpreted()) if may_have_backend(device) else NO_GPU
