"""The waits and the report of one loader in a plain loop."""

import os
from collections.abc import Iterator

import torch

from lit_prefetch._prefetch.source import Item
from lit_prefetch._report.advice import Loading
from lit_prefetch._report.cache_use import CacheUse
from lit_prefetch._report.meter import Meter, Timed
from lit_prefetch._report.reporter import Reporter, say
from lit_prefetch._utils.iterators import followed_by
from lit_prefetch._utils.ranks import rank_and_world_size


class LoopReport:
    """Each rank has its own stats. Only rank 0 reports, and no rank waits for another."""

    def __init__(self, stage: str, device: torch.device, loading: Loading, reports: bool) -> None:
        self._meter = Meter()
        self._stage = stage
        self.stats = self._meter.add_stage(stage, device)
        self.cache_use = CacheUse()
        self.reporter: Reporter | None = None
        self._pid = os.getpid()
        self._reported_steps = 0
        rank, _ = rank_and_world_size()
        if reports and rank == 0:
            self.reporter = Reporter(self._meter.stats, lambda _: loading)
            self._meter.on_wait = self.reporter.on_wait

    def timed(self, items: Iterator[Item]) -> Iterator[Item]:
        """Call as each pass begins."""
        if self.stats.epochs:
            self.cache_use.record_epoch_end()
        self._meter.begin_epoch(self._stage)
        timed = Timed(items, self._meter, self._stage)
        gpu_waits = self._meter.gpu_waits.get(self._stage)
        return timed if gpu_waits is None else followed_by(timed, gpu_waits.end_pass)

    def report(self) -> None:
        """Say nothing unless there were batches since the last call. A forked child has a copy, and says nothing."""
        if self.reporter is not None and self.stats.steps > self._reported_steps and os.getpid() == self._pid:
            self._reported_steps = self.stats.steps
            say(self.reporter.summary([self.reporter.findings()], self.cache_use.lines(self.stats.epochs)))
