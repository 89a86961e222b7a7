"""A DALI pipeline that decodes and augments the records that it is fed."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from lit_prefetch._adapters.dali_internals import dali
from lit_prefetch._prefetch.source import Item
from lit_prefetch.images import Normalize

# Each fed batch has, for each sample: its bytes, its label, and the box, sizes and flip of its view.
_INPUTS = 8
_FILTERS = {"bilinear": "INTERP_LINEAR", "bicubic": "INTERP_CUBIC", "lanczos": "INTERP_LANCZOS3"}
Graph = Callable[[Any, Any, str], Any]


@dataclass(frozen=True)
class Recipe:
    batch_size: int
    num_threads: int
    device: torch.device
    normalize: Normalize | None
    graph: Graph | None
    interpolation: str


class _Supply:
    """The external source. It refers to no pipeline, so that a pipeline is freed when it is dropped."""

    def __init__(self) -> None:
        self.items: Iterator[Item] = iter(())
        self.fed: deque[Item] = deque()
        self.error: Exception | None = None

    def __call__(self) -> Any:
        try:
            item = next(self.items)
            item.raise_error()
        except StopIteration:
            raise
        except Exception as error:  # Raised once the batches before it have come out.
            self.error = error
            raise StopIteration from None
        self.fed.append(item)
        data = item.data
        item.data = None
        return data


def _standard_graph(recipe: Recipe, encoded: Any, view: list[Any], decoder: str) -> Any:
    fn = dali().fn
    types = dali().types
    corner, box, scaled, window, size, flip = view
    images = fn.decoders.image_slice(
        encoded, corner, box, axes=[0, 1], normalized_anchor=False, normalized_shape=False, device=decoder
    )
    images = fn.resize(images, size=scaled, interp_type=getattr(types, _FILTERS[recipe.interpolation]), antialias=True)
    images = fn.slice(images, window, size, axes=[0, 1], normalized_anchor=False, normalized_shape=False)
    options: dict[str, Any] = {"dtype": types.UINT8}
    if (normalize := recipe.normalize) is not None:
        options = {"mean": [255 * x for x in normalize.mean], "std": [255 * x for x in normalize.std]}
    return fn.crop_mirror_normalize(images, mirror=flip, output_layout="CHW", **options)


class DecodePipeline:
    def __init__(self, recipe: Recipe, seed: int) -> None:
        self.recipe = recipe
        self._supply = _Supply()
        on_gpu = recipe.device.type == "cuda"
        self._pipeline = dali().Pipeline(
            recipe.batch_size,
            recipe.num_threads,
            recipe.device.index if on_gpu else None,
            seed=seed,
            exec_dynamic=True,  # Outputs then belong to us, and are not overwritten by later batches.
        )
        with self._pipeline:
            encoded, labels, *view = dali().fn.external_source(self._supply, num_outputs=_INPUTS, batch=True)
            decoder = "mixed" if on_gpu else "cpu"
            if recipe.graph is None:
                outputs = (_standard_graph(recipe, encoded, view, decoder), labels)
            else:
                outputs = recipe.graph(encoded, labels, decoder)
            self._pipeline.set_outputs(*(outputs if isinstance(outputs, tuple | list) else (outputs, labels)))
        self._pipeline.build()

    def run(self, items: Iterator[Item]) -> Iterator[Item]:
        supply = self._supply
        supply.items = items
        supply.error = None
        while True:
            try:
                outputs = self._pipeline.run()
            except StopIteration:
                self._pipeline.reset()
                break
            item = supply.fed.popleft()
            item.data = [self._tensor(output) for output in outputs]
            yield item
        if supply.error is not None:
            raise supply.error

    def under_way(self) -> list[int]:
        return [index for item in self._supply.fed for index in item.indices or ()]

    def drain(self) -> None:
        """DALI ignores a reset in mid-epoch, so the few batches under way are run out and dropped."""
        if self._supply.fed:
            deque(self.run(iter(())), maxlen=0)
        else:
            self._pipeline.reset()

    def _tensor(self, output: Any) -> torch.Tensor:
        if not output.is_dense_tensor():
            raise ValueError("the DALI graph must give every sample of a batch the same shape")
        tensor = from_dlpack(output.as_tensor())
        # On a GPU a copy puts the batch in torch's allocator, which knows of torch's streams.
        return tensor.clone() if tensor.is_cuda else tensor
