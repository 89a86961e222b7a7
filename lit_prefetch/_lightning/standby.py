"""Start a pass early: the next epoch's, or the next validation's."""

import math

from lit_prefetch._lightning.placement import Placement
from lit_prefetch._loading.pipeline import Pipeline
from lit_prefetch._loading.reader import PipelineFactory
from lit_prefetch._loading.source import BatchSource, Cursor, PassRequest


class Standby:
    """Holds at most one early pass, and gives it up only if it is exactly what is then asked for."""

    def __init__(self, source: BatchSource, placement: Placement, training: bool, pipeline: PipelineFactory) -> None:
        self._source, self._placement, self._training, self._pipeline = source, placement, training, pipeline
        self._early: tuple[object, Pipeline] | None = None

    @property
    def waiting(self) -> bool:
        return self._early is not None

    def request(self, cursor: Cursor, limit: float, budget: float) -> tuple[PassRequest, float]:
        # An exact source stops at the limit by itself, and gives up its workers on being asked for more.
        budget = math.inf if self._source.exact and budget >= limit else budget
        return PassRequest(
            cursor, None if math.isinf(limit) else int(limit), self._training, self._placement.expands
        ), budget

    def _conditions(self, request: PassRequest) -> tuple[PassRequest, object]:
        return request, self._source.appearance(self._placement.transform)

    def prepare(self, cursor: Cursor, limit: float, budget: float = math.inf) -> None:
        request, budget = self.request(cursor, limit, budget)
        if not self.waiting and (conditions := self._conditions(request))[1] is not None:
            pipeline = self._pipeline(self._source.open(request), budget)
            self._early = (conditions, pipeline)
            pipeline.start()

    def claim(self, request: PassRequest, budget: float) -> Pipeline | None:
        if self._early is None or self._early[0] != self._conditions(request):
            self.close()
            return None
        pipeline, self._early = self._early[1], None
        pipeline.allow(budget)
        return pipeline

    def close(self) -> None:
        early, self._early = self._early, None
        if early is not None:
            early[1].close()
