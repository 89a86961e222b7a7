"""``ckpt_path=last``: find the newest checkpoint. Jobs may share a folder, so a fit takes only its own job's."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from fsspec.core import url_to_fs
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lit_prefetch._adapters import libraries, lightning_internals
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.keys import derive
from lit_prefetch._utils.urls import shown
from lit_prefetch.app import checkpoints
from lit_prefetch.app.overrides import packaged
from lit_prefetch.app.settings import Given, Settings

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

# These keys of `data` change how a job loads, and not what it learns. `sampler` only repeats the group of that name.
_NOT_OF_THE_JOB = (
    "num_workers worker_type persistent_workers multiprocessing_context num_threads cache disk_cache "
    "retries read_timeout overlap_epochs depth device_depth transfer timeout report trace fuse log max_bad_samples "
    "max_pixels max_line max_sample max_row_group max_inflated max_shards eval_batch_size sampler decode"
).split()
# DDP's subprocesses have another `hydra.run.dir` than the command had, so they are told what it has found.
_FOUND = "LIT_PREFETCH_FOUND_CHECKPOINT"


def _comparable(value: object) -> object:
    """A URL that is signed again, and a folder with a final slash, are the same data."""
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if not isinstance(value, str):
        return value
    if shown(value) != value:
        value = shown(value).partition("?")[0]
    return value.removeprefix("./").rstrip("/")


def _typed(given: Given) -> set[str]:
    return {"model._target_" if key == "model" else key for key in given.typed}


def job_of(given: Given, resumed: Settings | None = None) -> dict[str, str]:
    """Return what tells this job from others. A resumed run belongs to its checkpoint's job, but for what it sets."""
    values = {key: given.values.get(key) for key in ("data._target_", "sampler._target_")} | given.changed
    if given.values["model._target_"] != packaged("model/convnet")["_target_"]:
        values["model._target_"] = given.values["model._target_"]
    job = {}
    if resumed is not None:
        typed = _typed(given)
        job = {key: value for key, value in resumed.job.items() if key not in typed}
    for key, value in values.items():
        group, _, inner = key.partition(".")
        is_of_loading = group == "data" and inner.partition(".")[0] in _NOT_OF_THE_JOB
        if not is_of_loading and "storage_options" not in key:
            job[key] = f"{derive(repr(_comparable(value))):016x}"
    return job


def _conflicts(given: Given, stored: dict[str, str]) -> list[str]:
    """Return the keys that this command sets otherwise. A checkpoint of an earlier release has no job, and fits all."""
    if not stored:
        return []
    job = job_of(given)
    keys = job.keys() | (_typed(given) & stored.keys())
    return sorted(key for key in keys if job.get(key) != stored.get(key))


def _differing_keys(jobs: list[dict[str, str]]) -> list[str]:
    """Return the keys that do not have the same value in every job."""
    keys = {key for job in jobs for key in job}
    return sorted(key for key in keys if len({job.get(key) for job in jobs}) > 1)


class _RunFolder(NamedTuple):
    folder: str
    # Whether each run has a new folder inside it, named by the time.
    is_dated: bool


def _places(trainer: Trainer) -> list[_RunFolder]:
    """Return the folders below which this command's earlier runs have saved."""
    config = HydraConfig.get()
    unresolved = OmegaConf.to_container(config.sweep if libraries.is_hydra_multirun() else config.run)
    assert isinstance(unresolved, dict)
    template = str(unresolved["dir"])
    root = (trainer.loggers[0].save_dir if trainer.loggers else None) or trainer.default_root_dir
    folders = [getattr(callback, "dirpath", None) or root for callback in trainer.checkpoint_callbacks] or [root]
    places = []
    for folder in map(files.absolute, folders):
        if "${now:" in template and f"{folder}{os.sep}".startswith(f"{config.runtime.output_dir}{os.sep}"):
            fixed_part = os.path.dirname(template.partition("${")[0])
            places.append(_RunFolder(os.path.join(config.runtime.cwd, fixed_part), is_dated=True))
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
    return sorted(times, key=lambda path: (times[path], path), reverse=True)


def _of_this_job(paths: list[str], given: Given) -> str:
    """Take the newest with the same keys, or else the newest of the one job that only had more keys."""
    own_job = job_of(given)
    jobs = {}
    for path in paths:
        try:
            with checkpoints.local_copy(path) as file:
                jobs[path] = checkpoints.settings_in(file, path, to_resume=True).job
        except ValueError as error:
            log.warning("ckpt_path=last skips a file: %s", error)
            continue
        if jobs[path] == own_job:
            return path
    if not jobs:
        raise ValueError(f"ckpt_path=last can resume none of the checkpoints, such as {paths[0]}")
    fitting = [path for path, job in jobs.items() if not _conflicts(given, job)]
    if not fitting:
        newest = next(iter(jobs))
        raise ValueError(
            f"ckpt_path=last finds no checkpoint of this job. The newest one differs in "
            f"{', '.join(_conflicts(given, jobs[newest]))}; to resume it all the same, set ckpt_path={newest}"
        )
    keys = _differing_keys([jobs[path] for path in fitting])
    if keys:
        raise ValueError(
            f"ckpt_path=last finds several jobs, which differ in {', '.join(keys)}. Repeat the whole command of one, "
            f"or name a file, as in ckpt_path={fitting[0]}"
        )
    return fitting[0]


def find_last(trainer: Trainer, given: Given, mode: str) -> str | None:
    """Return ``None`` for the first run of a fit that has a folder of its own, so that one command serves all runs."""
    has_subprocesses = lightning_internals.launches_subprocesses(trainer)
    if has_subprocesses and _FOUND in os.environ:
        return os.environ[_FOUND] or None
    places = _places(trainer)
    paths = _newest_first(places)
    folders = ", ".join(dict.fromkeys(place.folder for place in places))
    if paths:
        found = _of_this_job(paths, given) if mode == "fit" else paths[0]
        log.info("ckpt_path=last is %s", found)
    elif mode == "fit" and not any(place.is_dated for place in places):
        found = None
        log.warning("ckpt_path=last finds no checkpoint in %s yet, so training starts from the beginning.", folders)
    else:
        raise FileNotFoundError(
            f"ckpt_path=last finds no checkpoint in {folders}. Run the command where the fit ran, or name the file. "
            "With hydra.run.dir=FOLDER, a fit's first run may have ckpt_path=last too."
        )
    if has_subprocesses:
        os.environ[_FOUND] = found or ""
    return found
