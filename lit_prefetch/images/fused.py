"""``fuse``: a transform that gives the same bytes sooner, under any loader or none."""

import io
import os
from collections.abc import Callable
from typing import Any

from PIL import Image

from lit_prefetch._rng.generators import Generators
from lit_prefetch._rng.torch_modes import seeded
from lit_prefetch._utils import files
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._context import Operation
from lit_prefetch.images._fusing import steps
from lit_prefetch.images._fusing.wrappers import fetching, in_a_fetch
from lit_prefetch.images.decode import read_file

Transform = Callable[..., Any]


def _opened(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Image.Image:
    if isinstance(source, bytes | bytearray | memoryview):
        return Image.open(io.BytesIO(source)).convert("RGB")
    path = os.fspath(source)
    with Image.open(io.BytesIO(read_file(path)) if files.is_url(path) else path) as image:
        return image.convert("RGB")


class Fused:
    """Stands for a transform: attributes, both read and written, and ``isinstance`` go through to it."""

    _original: Transform

    def __init__(self, original: Transform) -> None:
        vars(self)["_original"] = original

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._original.__class__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return fuse, (self._original,)

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__copy__"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __repr__(self) -> str:
        return repr(self._original)

    def explain(self) -> str:
        """Run the transform once on a made-up JPEG file, and say what was fused. No generator is changed."""
        file = io.BytesIO()
        Image.linear_gradient("L").resize((640, 480)).convert("RGB").save(file, "JPEG")
        with seeded(0), Generators.held_by(self._original).kept(), fetching() as fetch:
            self(file.getvalue())
        lines = [f"Fused, with the number of calls: {fetch.stats.counts(Operation) or 'nothing'}."]
        return "\n".join(lines + [f"Not fused: {reason}." for reason in fetch.stats.declined])

    def __call__(self, *inputs: Any, **options: object) -> Any:
        source = inputs[0] if len(inputs) == 1 and not options else None
        with in_a_fetch():
            if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
                return steps.apply(self._original, _opened(source))
            if isinstance(source, Image.Image):
                return steps.apply(self._original, source)
            return self._original(*inputs, **options)


def fuse(transform: Transform) -> Fused:
    """A callable on a path, bytes or a Pillow image, with the result and the draws of ``transform`` on that image.

    A file counts as ``Image.open(source).convert("RGB")``. Any other input goes to ``transform`` as it is.
    ``explain()`` on the result says what is fused.

    Args:
        transform: Any function of a Pillow image, such as a pipeline of torchvision (v1 or v2) or timm.
    """
    if not callable(transform):
        raise TypeError(f"fuse takes a transform, not {transform!r}")
    cpu_backend()  # Checked now, so that forked workers inherit the result.
    return Fused(unfused(transform))


def unfused(transform: Transform) -> Transform:
    return transform._original if type(transform) is Fused else transform
