"""Which job a checkpoint belongs to.

A job is the values of the keys that change what a fit learns, and of those that its sweep varies.
A checkpoint holds a hash of each.
"""

import os

from lit_prefetch._utils.keys import derive
from lit_prefetch._utils.urls import shown
from lit_prefetch.app.overrides import packaged
from lit_prefetch.app.settings import Given, SavedSettings

Job = dict[str, str]

# These keys of `data` change how a job loads, and not what it learns. `sampler` only repeats the group of that name.
_OF_LOADING = (
    "num_workers worker_type persistent_workers multiprocessing_context num_threads cache disk_cache "
    "retries read_timeout overlap_epochs depth device_depth transfer timeout report trace fuse log max_bad_samples "
    "max_pixels max_line max_sample max_row_group max_inflated max_shards eval_batch_size sampler decode "
    "test test_files test_table test_path"
).split()
_GROUPS = ("data", "model", "sampler")


def _comparable(value: object) -> object:
    """A URL that is signed again, and a folder with a final slash, are the same data."""
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if not isinstance(value, str):
        return value
    if shown(value) != value:
        value = shown(value).partition("?")[0]
    return value.removeprefix("./").rstrip("/")


def _hash(value: object) -> str:
    return f"{derive(repr(_comparable(value))):016x}"


def _changes_learning(key: str) -> bool:
    group, _, inner = key.partition(".")
    is_of_loading = group == "data" and inner.partition(".")[0] in _OF_LOADING
    return group in (*_GROUPS, "seed") and not is_of_loading and "storage_options" not in key


def _keys_in_job(keys: set[str]) -> set[str]:
    """The choice of a group, as in ``model=timm``, counts by its target."""
    return {f"{key}._target_" if key in _GROUPS else key for key in keys}


def _typed_values(given: Given, keys: set[str]) -> Job:
    """Return the hashes of those of ``keys`` that are typed, and are part of a job only in a sweep."""
    return {key: _hash(given.texts[key]) for key in keys & given.typed if not _changes_learning(key)}


def job_of(given: Given, resumed: SavedSettings | None = None) -> Job:
    """A resumed run belongs to its checkpoint's job, but for what it sets."""
    values = {key: given.values.get(key) for key in ("data._target_", "sampler._target_")} | given.changed
    if given.values["model._target_"] != packaged("model/convnet")["_target_"]:
        values["model._target_"] = given.values["model._target_"]
    stored = {} if resumed is None else resumed.job
    typed = _keys_in_job(given.typed)
    job = {key: value for key, value in stored.items() if key not in typed}
    job |= {key: _hash(value) for key, value in values.items() if _changes_learning(key)}
    return job | _typed_values(given, given.swept | stored.keys())


def conflicts(given: Given, stored: Job, keys: set[str] | None = None) -> list[str]:
    """Return the keys that this command sets otherwise. By default all that it sets are compared."""
    if not stored:  # A checkpoint of an earlier release has no job, and fits all.
        return []
    job = job_of(given) | _typed_values(given, set(stored))
    if keys is None:
        keys = job.keys() | (_keys_in_job(given.typed) & stored.keys())
    return sorted(key for key in keys if job.get(key) != stored.get(key))


def keys_that_choose(given: Given) -> set[str]:
    """Return the keys by which an evaluation picks a job. Those of ``data`` describe what is evaluated."""
    typed = {key for key in given.typed if key.partition(".")[0] != "data"}
    return _keys_in_job(typed | given.swept)


def differing_keys(jobs: list[Job]) -> list[str]:
    """Return the keys that do not have the same value in every job."""
    keys = {key for job in jobs for key in job}
    return sorted(key for key in keys if len({job.get(key) for job in jobs}) > 1)


def submission_of(given: Given) -> str:
    """Return what is the same in each run of this command in one SLURM job. Without SLURM it is empty."""
    number = os.environ.get("SLURM_JOB_ID")
    if not number:
        return ""
    typed = sorted((key, _hash(text)) for key, text in given.texts.items() if "storage_options" not in key)
    return _hash((number, typed, sorted(job_of(given).items())))


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")
