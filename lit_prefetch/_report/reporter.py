"""Say whether data was the bottleneck: early in a run that waits, and at the end of every run."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lit_prefetch._report.advice import NO_CHANGE, Loading, advice, cache_advice, decode_advice
from lit_prefetch._report.stats import StageStats
from lit_prefetch._report.work import time_lines, work_lines
from lit_prefetch._utils.errors import log

# Below this share of waiting, nothing that a user could change is worth the trouble.
DATA_BOUND = 0.1
# A stage is profiled once it has waited so long, and again each time its wait has grown by the factor.
_FIRST_PROFILE_SECONDS = 0.5
_PROFILE_FACTOR = 4
# The early notice comes once the stages have run so long. If none is due, that is looked at again at this interval.
NOTICE_SECONDS = 20.0
_NAMES = {"train": "training", "val": "validation", "test": "testing", "predict": "prediction"}

_report_log = log.getChild("report")


def say(lines: Sequence[str]) -> None:
    """Log at the level INFO. Unless our logger has a level, that is shown, and without a handler it is printed."""
    _report_log.setLevel(log.level or logging.INFO)
    if _report_log.hasHandlers():
        _report_log.info("\n".join(lines))
    elif _report_log.isEnabledFor(logging.INFO):
        print(*lines, sep="\n", file=sys.stdout, flush=True)


class Finding(NamedTuple):
    """One rank's account of one stage."""

    stats: StageStats
    # These are empty unless the stage is data-bound.
    advice: str = ""
    details: Sequence[str] = ()


def _finding(stats: StageStats, loading: Loading | None) -> Finding:
    if loading is None or stats.wait_fraction < DATA_BOUND:
        return Finding(stats)
    best = advice(stats, loading)
    others = [change for change in (decode_advice(stats, loading), cache_advice(stats, loading)) if change]
    hints = [f"  Decoding is a large part of loading: {change}." for change in others if change != best]
    return Finding(stats, best, [*time_lines(loading.sample_times()), *hints])


def _advice_line(change: str) -> str:
    return f"  {change}." if change.startswith(NO_CHANGE) else f"  Most likely to help: {change}."


class Reporter:
    def __init__(
        self,
        stats: dict[str, StageStats],
        loading_of: Callable[[str], Loading | None],
        is_first_to_speak: Callable[[], bool] = lambda: True,
    ) -> None:
        """``is_first_to_speak`` is true on one rank only."""
        self._stats = stats
        self._loading_of = loading_of
        self._is_first_to_speak = is_first_to_speak
        # By stage: the wait after which it is next profiled.
        self._profile_after = dict.fromkeys(_NAMES, _FIRST_PROFILE_SECONDS)
        self._notice_at: float | None = time.monotonic() + NOTICE_SECONDS

    def on_wait(self, stage: str) -> None:
        stats = self._stats[stage]
        # The first batch of all waits for workers to start.
        waited = stats.wait_seconds - (stats.first_batch_seconds if stats.epochs <= 1 else 0.0)
        if waited < _FIRST_PROFILE_SECONDS or waited < DATA_BOUND * stats.seconds or stage not in _NAMES:
            return
        if waited >= self._profile_after[stage]:
            self._profile_after[stage] = _PROFILE_FACTOR * waited
            loading = self._loading_of(stage)
            for fusing in () if loading is None else loading.fusings:
                fusing.ask_for_profile()
        elif self._notice_at is not None and time.monotonic() >= self._notice_at:
            self._give_notice(stage, waited)

    def _give_notice(self, stage: str, waited: float) -> None:
        if waited < DATA_BOUND * sum(stats.seconds for stats in self._stats.values()):
            return
        finding = _finding(self._stats[stage], self._loading_of(stage))
        if not finding.advice or finding.advice.startswith(NO_CHANGE):
            self._notice_at = time.monotonic() + NOTICE_SECONDS
            return
        self._notice_at = None
        if self._is_first_to_speak():
            waits = f"lit_prefetch: {_NAMES[stage]} is waiting for data {finding.stats.wait_fraction:.0%} of the time."
            say([waits, *finding.details, _advice_line(finding.advice)])

    def findings(self) -> dict[str, Finding]:
        """Return this rank's, by stage."""
        stages = [stage for stage in _NAMES if stage in self._stats and self._stats[stage].steps]
        return {stage: _finding(self._stats[stage], self._loading_of(stage)) for stage in stages}

    def summary(self, by_rank: list[dict[str, Finding]], cache_lines: Sequence[str]) -> list[str]:
        """``by_rank`` starts with this rank's findings."""
        main = next(iter(by_rank[0]), None)
        loading = None if main is None else self._loading_of(main)
        work = [] if main is None or loading is None else work_lines(self._stats[main], loading)
        return lines(by_rank, [*work, *cache_lines])


def lines(by_rank: list[dict[str, Finding]], work: Sequence[str] = ()) -> list[str]:
    """Each stage is told by the rank that waited most. The advice is for the stage that lost the most time."""
    slowest = {}
    for stage in _NAMES:
        ranks = [rank for rank, findings in enumerate(by_rank) if stage in findings]
        if ranks:
            slowest[stage] = max(ranks, key=lambda rank: by_rank[rank][stage].stats.wait_fraction)
    if not slowest:
        return []
    told = {stage: by_rank[rank][stage] for stage, rank in slowest.items()}
    main, *others = told
    stats = told[main].stats
    share = stats.wait_fraction
    speed = sum(findings[main].stats.samples_per_second for findings in by_rank if main in findings)
    text = [
        f"lit_prefetch: {_NAMES[main]} was {'data-bound' if share >= DATA_BOUND else 'compute-bound'}. It waited for "
        f"data {share:.0%} of the time ({stats.wait_per_step * 1000:.1f} ms a step, {speed:,.0f} samples/s).",
    ]
    for stage in others:
        text.append(f"  {_NAMES[stage].capitalize()} waited {told[stage].stats.wait_fraction:.0%} of its time.")
    text.append(f"  With no waiting the run would be {_gain([finding.stats for finding in told.values()])} as fast.")
    if len(by_rank) > 1:
        text.append(f"  Each wait is the slowest rank's. In {_NAMES[main]}, rank {slowest[main]} was the slowest.")
    everyone = [finding.stats for findings in by_rank for finding in findings.values()]
    if replaced := sum(stats.replaced_samples for stats in everyone):
        text.append(f"  Bad samples replaced: {replaced}.")
    if retried := sum(stats.retried_reads for stats in everyone):
        text.append(f"  Requests that were made again after a transient error: {retried}.")
    return [*text, *work, *_conclusion(told, main)]


def _gain(stages: list[StageStats]) -> str:
    seconds = sum(stats.seconds for stats in stages)
    working = sum(stats.seconds * (1 - stats.wait_fraction) for stats in stages)
    return f"up to {seconds / working:.2f}x" if working > seconds / 100 else "over 100x"


def _conclusion(told: dict[str, Finding], main: str) -> list[str]:
    waiting = [stage for stage, finding in told.items() if finding.advice]
    if not waiting:
        return [_advice_line("a faster step, as loading keeps up")]
    stage = max(waiting, key=lambda stage: told[stage].stats.wait_seconds)
    which = [] if stage == main else [f"  {_NAMES[stage].capitalize()} lost the most time, so the rest is about it."]
    return [*which, *told[stage].details, _advice_line(told[stage].advice)]
