"""Find the checkpoint that ``ckpt_path=last`` or ``best`` means, or that a requeued fit goes on from."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from fsspec.core import url_to_fs
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lit_prefetch._adapters import libraries, lightning_internals
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import log
from lit_prefetch.app import checkpoints
from lit_prefetch.app.best import best_beside, is_named_best
from lit_prefetch.app.job import conflicts, differing_keys, job_of, keys_that_choose, submission_of, was_requeued
from lit_prefetch.app.settings import Given, SavedSettings

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

# DDP's subprocesses have another `hydra.run.dir` than the command had, so they are told what it has found.
_FOUND = "LIT_PREFETCH_FOUND_CHECKPOINT"


class _RunFolder(NamedTuple):
    folder: str
    # Whether each run has a new folder inside it, named by the time.
    is_dated: bool


def _unresolved_dir(node: object) -> str:
    values: Any = OmegaConf.to_container(node, resolve=False)
    return str(values["dir"])


def _places(trainer: Trainer) -> list[_RunFolder]:
    """Return the folders below which this command's earlier runs have saved."""
    config = HydraConfig.get()
    of_run = _unresolved_dir(config.run)
    of_sweep = _unresolved_dir(config.sweep)
    is_dated = "${now:" in (of_sweep if libraries.is_hydra_multirun() else of_run)
    root = (trainer.loggers[0].save_dir if trainer.loggers else None) or trainer.default_root_dir
    folders = [getattr(callback, "dirpath", None) or root for callback in trainer.checkpoint_callbacks] or [root]
    places = []
    for folder in map(files.absolute, folders):
        if is_dated and f"{folder}{os.sep}".startswith(f"{config.runtime.output_dir}{os.sep}"):
            # A job may have run alone or in a sweep.
            fixed_parts = [os.path.dirname(path.partition("${")[0]) for path in (of_run, of_sweep) if "${now:" in path]
            places += [_RunFolder(os.path.join(config.runtime.cwd, part), is_dated=True) for part in fixed_parts]
        else:
            places.append(_RunFolder(folder, is_dated=False))
    return places


def _newest_first(places: list[_RunFolder]) -> list[str]:
    times = {}
    for place in places:
        store, folder = url_to_fs(place.folder)
        for name in store.find(folder):
            if name.endswith(".ckpt"):
                times[store.unstrip_protocol(name) if files.is_url(place.folder) else name] = store.modified(name)
    # A best checkpoint may be a new copy of an old one.
    return sorted(times, key=lambda path: (not is_named_best(path), times[path], path), reverse=True)


def _with_settings(paths: list[str], to_resume: bool) -> Iterator[tuple[str, SavedSettings]]:
    for path in paths:
        try:
            with checkpoints.local_copy(path) as file:
                yield path, checkpoints.settings_in(file, path, to_resume=to_resume)
        except ValueError as error:
            if not to_resume and path == paths[0]:  # The scores of an older file would pass for this one's.
                raise
            log.warning("The search for a checkpoint skips a file: %s", error)


def _to_resume(paths: list[str], given: Given) -> str | None:
    """Take the newest with the same keys, or else the newest of the one job that only had more keys.

    Return ``None`` for a sweep's job that has none.
    """
    own_job = job_of(given)
    jobs = {}
    for path, settings in _with_settings(paths, to_resume=True):
        if settings.job == own_job:
            return path
        jobs[path] = settings.job
    if not jobs:
        raise ValueError(f"ckpt_path=last can resume none of the checkpoints, such as {paths[0]}")
    fitting = [path for path, job in jobs.items() if not conflicts(given, job)]
    if given.swept:  # A checkpoint without a job would fit every job of the sweep.
        fitting = [path for path in fitting if jobs[path]]
    if not fitting:
        if given.swept:
            return None
        newest = next(iter(jobs))
        raise ValueError(
            f"ckpt_path=last finds no checkpoint of this job. The newest one differs in "
            f"{', '.join(conflicts(given, jobs[newest]))}; to resume it all the same, set ckpt_path={newest}"
        )
    keys = differing_keys([jobs[path] for path in fitting])
    if keys:
        raise ValueError(
            f"ckpt_path=last finds several jobs, which differ in {', '.join(keys)}. Repeat the whole command of one, "
            f"or name a file, as in ckpt_path={fitting[0]}"
        )
    return fitting[0]


def _to_evaluate(paths: list[str], given: Given) -> str:
    """Take the newest. Where jobs differ in a key that the command sets, take it from those that have its value."""
    keys = keys_that_choose(given)
    jobs = {}
    for path, settings in _with_settings(paths, to_resume=False):
        if not conflicts(given, settings.job, keys):
            return path
        jobs[path] = settings.job
    keys.intersection_update(differing_keys(list(jobs.values())))
    for path, job in jobs.items():
        if not conflicts(given, job, keys):
            return path
    raise ValueError(f"no checkpoint is of a job with this {', '.join(sorted(keys))}; name a file in ckpt_path")


def _last(places: list[_RunFolder], given: Given, mode: str) -> str | None:
    """Return ``None`` for the first run of a fit that has a folder of its own, so that one command serves all runs."""
    paths = _newest_first(places)
    folders = ", ".join(dict.fromkeys(place.folder for place in places))
    if mode != "fit" and paths:
        return _to_evaluate(paths, given)
    if not paths and (mode != "fit" or any(place.is_dated for place in places)):
        raise FileNotFoundError(
            f"ckpt_path={given.texts.get('ckpt_path', 'last')} finds no checkpoint in {folders}. Run the command where "
            "the fit ran, or name the file. With hydra.run.dir=FOLDER, a fit's first run may have ckpt_path=last too."
        )
    found = _to_resume(paths, given) if paths else None
    if found is None:
        log.warning("This job has no checkpoint in %s yet, so training starts from the beginning.", folders)
    return found


def _best(last: str) -> str:
    best = best_beside(last)
    if best is None:
        raise FileNotFoundError(f"ckpt_path=best finds no best checkpoint beside {last}; use ckpt_path=last")
    return best


def _of_submission(places: list[_RunFolder], submission: str) -> str | None:
    saved = _with_settings(_newest_first(places), to_resume=True)
    return next((path for path, settings in saved if settings.submission == submission), None)


def _search(trainer: Trainer, given: Given, mode: str, name: str | None) -> str | None:
    if mode == "fit" and was_requeued() and (submission := submission_of(given)):
        own = _of_submission(_places(trainer), submission)
        if own is not None:
            log.info("SLURM has requeued this job, so it goes on from %s", own)
            return own
    if name not in ("last", "best"):
        return name
    found = _last(_places(trainer), given, mode)
    if found is not None:
        found = _best(found) if name == "best" else found
        log.info("ckpt_path=%s is %s", name, found)
    return found


def find_checkpoint(trainer: Trainer, given: Given, mode: str, name: str | None) -> str | None:
    """Return the checkpoint to start from. ``name`` is the value of ``ckpt_path``."""
    has_subprocesses = lightning_internals.launches_subprocesses(trainer)
    if has_subprocesses and _FOUND in os.environ:
        return os.environ[_FOUND] or None
    found = _search(trainer, given, mode, name)
    if has_subprocesses:
        os.environ[_FOUND] = found or ""
    return found
