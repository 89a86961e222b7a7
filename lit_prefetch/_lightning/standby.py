"""Start passes of our loaders, some of them early: the next epoch's, and the next validation's."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from lit_prefetch._loading import inspection
from lit_prefetch._loading.epochs import Cursor, EpochLoader, Item, Request
from lit_prefetch._loading.pipeline import Pipeline


def _request(cursor: Cursor, limit: float, training: bool) -> Request:
    return Request(cursor, None if math.isinf(limit) else int(limit), training)


def _budget(budget: float, limit: float) -> float:
    # Our loaders stop at the limit by themselves, and give up their workers on being asked for more.
    return budget if budget < limit else math.inf


class Standby:
    """Holds at most one early pass, and uses it only if it is exactly what is then asked for."""

    def __init__(
        self, loader: EpochLoader, transform: Any, training: bool, pipeline: Callable[[Iterator[Item], float], Pipeline]
    ) -> None:
        self._loader, self._transform, self._training, self._pipeline = loader, transform, training, pipeline
        self._early: tuple[Any, Pipeline] | None = None

    @property
    def waiting(self) -> bool:
        return self._early is not None

    def _conditions(self, request: Request) -> Any:
        return request, self._loader._appearance(), inspection.appearance(self._transform)

    def prepare(self, cursor: Cursor, limit: float, budget: float = math.inf) -> None:
        if not self.waiting and not self._loader._prefetches and self._loader._may_open_early():
            request = _request(cursor, limit, self._training)
            pipeline = self._pipeline(self._loader._open(request), _budget(budget, limit))
            self._early = (self._conditions(request), pipeline)
            pipeline.start()

    def open(self, cursor: Cursor, limit: float, budget: float, gather: Callable[[Any], list[Any]] | None) -> Pipeline:
        request = _request(cursor, limit, self._training)
        if self._early is not None and self._early[0] == self._conditions(request):
            pipeline, self._early = self._early[1], None
            pipeline.allow(_budget(budget, limit))
            return pipeline
        self.close()
        return self._pipeline(self._loader._open(request._replace(gather=gather)), _budget(budget, limit))

    def close(self) -> None:
        early, self._early = self._early, None
        if early is not None:
            early[1].close()
