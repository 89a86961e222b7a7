"""The report of one run of a trainer."""

from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.run import Run
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._report.advice import Loading
from lit_prefetch._report.reporter import Finding, Reporter, say
from lit_prefetch.images._datasets import Reception


class RunReport:
    def __init__(self, run: Run, feeds: Feeds) -> None:
        self._run = run
        self._trainer = run.trainer
        self._feeds = feeds
        self._reporter: Reporter | None = None
        self._lines: list[str] = []

    def begin(self) -> None:
        """Call as the loop starts. A collective."""
        run = self._run
        if self._feeds.options.report and not self._trainer.barebones:
            run.ranks.prepare_last_gather()
            self._reporter = Reporter(run.meter.stats, self._loading_of, run.ranks.is_first)
            run.meter.on_wait = self._reporter.on_wait

    def end(self, on_all_ranks: bool = True) -> None:
        """Call as the loop ends. With ``on_all_ranks``, they must all call it."""
        reporter = self._reporter
        self._reporter = self._run.meter.on_wait = None
        self._run.meter.pause()
        if reporter is None:
            return
        findings = reporter.findings()
        by_rank: list[dict[str, Finding]] = self._run.ranks.last_gather(findings) if on_all_ranks else [findings]
        if self._trainer.is_global_zero and findings:
            epochs = next(iter(findings.values())).stats.epochs
            self._lines = reporter.summary(by_rank, self._feeds.cache_use.lines(epochs))

    def show(self) -> None:
        """Call once the progress bar has ended."""
        if self._lines:
            say(self._lines)
        self._lines = []

    def _loading_of(self, stage: str) -> Loading | None:
        """Of a stage's loaders, the first stands for all."""
        trainer = self._trainer
        wrapped = next(iter(self._feeds.of(stage)), None)
        if wrapped is None:
            return None
        return Loading(
            wrapped.loader,
            wrapped.source,
            Reception(Receiver.HOST) if wrapped.feed is None else wrapped.feed.placement.reception,
            trainer.world_size,
            trainer.num_devices,
            overlaps=self._feeds.options.overlaps_epochs,
            repeats=trainer.state.fn == "fit",
        )
