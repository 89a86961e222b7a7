"""Which steps of a pipeline are fused, and the proof that this changes nothing."""

import io
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_prefetch._core.errors import log
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch.images._fusing.conversion import Conversion, PendingImage, closing_conversion
from lit_prefetch.images._fusing.geometry import fold, leading_geometry
from lit_prefetch.images._fusing.sources import PillowPicture, plain_picture
from lit_prefetch.images._fusing.steps import Step, read_steps, run_step
from lit_prefetch.images._kernel.choice import library
from lit_prefetch.images.picture import Picture, takes_pictures

# Whether a sequence of classes gave the same both ways. Forked workers inherit it.
_proven: dict[tuple[type, ...], bool] = {}


@contextmanager
def _own_draws(seed: int) -> Iterator[Callable[[], object]]:
    """Leave every generator as it was. The function that it yields tells how far they have run."""
    python_state = random.getstate()
    random.seed(seed)
    try:
        with PrivateRandom(seed):
            yield lambda: (torch.rand(1).item(), random.random())
    finally:
        random.setstate(python_state)


def _facts(result: Any) -> object:
    if isinstance(result, Image.Image):
        return result.mode, result.size, result.tobytes()
    return type(result), result.dtype, result.shape, result.stride(), result.numpy().tobytes()


def _samples(steps: Sequence[Step]) -> Iterator[bytes]:
    """Noise, as JPEGs that are a little larger than any size in ``steps``."""
    side = min(1500, max([32, *(int(np.max(vars(step.transform).get("size", 0))) for step in steps)]))
    for seed, shape in enumerate(((side + 9, side * 3 // 2 + 1), (side * 4 // 3 + 2, side + 14))):
        noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8))
        noise.save(file := io.BytesIO(), "JPEG")
        yield from [file.getvalue()] * 2


class Plan:
    """The steps up to ``geometry`` become one view, and those in ``converted`` one table. The others just run."""

    def __init__(self, steps: list[Step], *, prove: bool = True) -> None:
        self.steps = steps
        self.geometry, self.obstacle = leading_geometry(steps)
        self.starts_tuned = bool(steps) and takes_pictures(steps[0].transform)
        self.converted, self._conversion = closing_conversion(steps), None
        if self.converted and library() is not None:
            try:
                self._conversion = Conversion(steps[self.converted.start : self.converted.stop])
            except Exception:  # The steps will raise it themselves, if it is an error.
                self._conversion = None
        if self._conversion is None:
            self.converted = range(len(steps), len(steps))
        if prove and not self._holds():
            self.geometry, self.obstacle, self._conversion = 0, "fusing gave another result in a trial", None
            self.converted = range(len(steps), len(steps))

    @classmethod
    def of(cls, transform: object) -> "Plan":
        return cls(read_steps(transform))

    @property
    def fused(self) -> list[Step]:
        return [*self.steps[: self.geometry], *self.steps[self.converted.start : self.converted.stop]]

    @property
    def shortens_decoding(self) -> bool:
        return bool(self.geometry) or self.starts_tuned

    def run(self, picture: Picture, defer: bool = False) -> Any:
        """With ``defer``, a pipeline that ends in the conversion gives a ``PendingImage``."""
        start, value = self.converted.start, None
        if self.starts_tuned and not isinstance(picture, PillowPicture):
            done, value = 1, self.steps[0].transform.from_picture(picture)
        else:
            view, done = fold(self.steps[: self.geometry], picture.size)
            if not done:
                value = picture.pillow()
            elif done == start and self._conversion is not None and min(view.size) > 1:
                return self._finish(picture.cut([view])[0], self._conversion, defer)
            else:
                value = picture.wrap(picture.cut([view])[0])
        for step in self.steps[done:start]:
            value = run_step(step.transform, value)
        if (
            self._conversion is not None
            and isinstance(value, Image.Image)
            and value.mode == "RGB"
            and min(value.size) > 1
        ):
            return self._finish(np.array(value), self._conversion, defer)
        for step in self.steps[max(done, start) :]:
            value = run_step(step.transform, value)
        return value

    def _finish(self, pixels: Any, conversion: Conversion, defer: bool) -> Any:
        rest = self.steps[self.converted.stop :]
        value = PendingImage(pixels, conversion) if defer and not rest else conversion(pixels)
        for step in rest:
            value = run_step(step.transform, value)
        return value

    def _both_ways(self) -> list[Callable[[bytes], Any]]:
        """The fused steps alone. The user's others may count their calls, or draw from generators of their own."""
        steps, plan = self.fused, Plan(self.fused, prove=False)

        def plainly(data: bytes) -> Any:
            value = Image.open(io.BytesIO(data)).convert("RGB")
            for step in steps:
                value = step.transform(value)
            return value

        return [plainly, lambda data: plan.run(plain_picture(data))]

    def _holds(self) -> bool:
        kinds = tuple(type(step.transform) for step in self.fused)
        if kinds and kinds not in _proven:
            ways, outcomes = self._both_ways(), list[object]()
            for seed, data in enumerate(_samples(self.fused)):
                for way in ways:
                    with _own_draws(seed) as progress:
                        try:
                            outcomes.append((_facts(way(data)), progress()))
                        except Exception as error:
                            outcomes.append(type(error))
            _proven[kinds] = outcomes[::2] == outcomes[1::2]
            if not _proven[kinds]:
                names = ", ".join(step.name for step in self.fused)
                log.warning("lit_prefetch: fusing %s gave another result in a trial, so they run as they are.", names)
        return _proven.get(kinds, True)

    def seconds_saved(self, files: Sequence[bytes]) -> float:
        """The CPU time that fusing saves on a file, on average."""
        spent = [0.0, 0.0]
        for seed, data in enumerate(files):
            for number, way in enumerate(self._both_ways()):
                with _own_draws(seed):
                    began = time.thread_time()
                    way(data)
                    spent[number] += time.thread_time() - began
        return (spent[0] - spent[1]) / len(files)

    def explain(self) -> str:
        def names(steps: Sequence[Step]) -> str:
            return ", ".join(step.name for step in steps)

        lead, start, stop = self.geometry or self.starts_tuned, self.converted.start, self.converted.stop
        lines = [f"Fused with the decode: {names(self.steps[:lead]) or 'nothing'}."]
        if self.converted:
            lines.append(f"Fused into one pass: {names(self.steps[start:stop])}.")
        if rest := [*self.steps[lead:start], *self.steps[stop:]]:
            lines.append(f"Run as they are: {names(rest)}.")
        if self.geometry < start and not self.starts_tuned:
            lines.append(f"{self.steps[self.geometry].name} stopped the fused decode: {self.obstacle}.")
        return "\n".join(lines)
