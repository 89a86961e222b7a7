"""``fuse``: a torchvision or timm pipeline that gives the same bytes sooner."""

import io
import os
import random
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from lit_prefetch._storage import files
from lit_prefetch._storage.store import DEFAULT_STORE
from lit_prefetch.images._fusing.plan import Plan
from lit_prefetch.images._fusing.sources import PillowPicture, Undecodable, plain_picture
from lit_prefetch.images._fusing.steps import snapshot
from lit_prefetch.images.picture import Picture

Transform = Callable[..., Any]


class Fuser:
    """Keeps the plan of whichever transform it was last asked about, and follows edits to it."""

    def __init__(self) -> None:
        self._latest: tuple[object, Plan] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fuser, ()

    def plan(self, transform: Transform) -> Plan:
        # The plan keeps the steps alive, so no other object can take one of these ids.
        now, latest = (snapshot(transform := unfused(transform)), torch.get_default_dtype()), self._latest
        if latest is None or latest[0] != now:
            latest = self._latest = (now, Plan.of(transform))
        return latest[1]

    def on_picture(self, transform: Transform, picture: Picture, defer: bool = False) -> Any:
        return self.plan(transform).run(picture, defer)

    def on_file(self, transform: Transform, data: bytes, defer: bool = False) -> Any:
        """Raises ``Undecodable`` with the generators as they were, for the original decodes before it draws."""
        plan, picture = self.plan(transform), plain_picture(data)
        states = torch.get_rng_state(), random.getstate()
        try:
            return plan.run(picture, defer)
        except Undecodable:
            torch.set_rng_state(states[0])
            random.setstate(states[1])
            raise

    def on_anything(self, transform: Transform, *inputs: object, **options: object) -> Any:
        image = inputs[0] if len(inputs) == 1 and not options else None
        if (
            isinstance(image, Image.Image)
            and image.mode == "RGB"
            and min(image.size)
            and (plan := self.plan(transform)).fused
        ):
            image.load()  # Which may turn a TIFF upright.
            return plan.run(PillowPicture(image))
        return transform(*inputs, **options)


class Fused:
    """Stands for a transform: attributes, both read and written, and ``isinstance`` go through to it."""

    _original: Transform
    _fuser: Fuser
    _opens_files: bool

    def __init__(self, original: Transform, opens_files: bool) -> None:
        vars(self).update(_original=original, _fuser=Fuser(), _opens_files=opens_files)
        self._fuser.plan(original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._original.__class__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _fused, (self._original, self._opens_files)

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__copy__"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __repr__(self) -> str:
        return repr(self._original)

    def explain(self) -> str:
        """Which steps are fused, and what stopped it."""
        return self._fuser.plan(self._original).explain()

    def __call__(self, *inputs: Any, **options: object) -> Any:
        source = inputs[0] if self._opens_files and len(inputs) == 1 and not options else None
        if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            return self._fuser.on_anything(self._original, *inputs, **options)
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        data = bytes(inputs[0]) if path is None else DEFAULT_STORE.read(path)
        try:
            return self._fuser.on_file(self._original, data)
        except Undecodable:
            file = io.BytesIO(data) if path is None or files.is_url(path) else path
        return self._original(Image.open(file).convert("RGB"))


def _fused(original: Transform, opens_files: bool) -> Fused:
    return Fused(original, opens_files)


def fuse(transform: Transform) -> Fused:
    """A callable on a path, bytes or a Pillow image, with the result and the draws of ``transform`` on that image.

    A file counts as ``Image.open(source).convert("RGB")``. Any other input goes to ``transform`` as it is.
    ``explain()`` on the result says which steps were fused.

    Args:
        transform: A pipeline of torchvision (v1 or v2) or timm. Steps that we do not know just run.
    """
    if not callable(transform):
        raise TypeError(f"fuse takes a transform, not {transform!r}")
    return Fused(unfused(transform), opens_files=True)


def unfused(transform: Transform) -> Transform:
    return transform._original if type(transform) is Fused else transform
