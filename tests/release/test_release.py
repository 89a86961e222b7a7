"""Orders, draws, stored formats and the public API are those of each release."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

from tests.release import observe, stored

HERE = Path(__file__).parent
RELEASES = {name: json.loads((HERE / f"{name}.json").read_text()) for name in ("699903e", "237de29")}


@pytest.mark.parametrize("subject", ["orders", "crops", "draws", "states", "caches"])
def test_values_are_the_releases(subject):
    now = getattr(observe, subject)()
    for release, golden in RELEASES.items():
        assert now == golden[subject], release


@pytest.mark.parametrize("release", RELEASES)
def test_the_state_of_a_dali_loader(release):
    pytest.importorskip("nvidia.dali")
    assert observe.dali_state() == RELEASES[release]["dali_state"]


def test_the_indexes_and_caches_of_237de29_open_whole_and_none_is_made_again():
    shutil.unpack_archive(HERE / "237de29.zip")
    before = stored.cached_files()
    formats = "copy-v1 parquet-images-v1 parquet-rows-v1 reads-v1 tar-index-v1 text-scan-v1".split()
    assert sorted({name.partition("/")[0] for name in before}) == formats
    assert sum(name.startswith("tar-index-v1") for name in before) == 1  # The other shard has its .lpidx.
    assert stored.samples() == json.loads(Path("samples.json").read_text())
    assert stored.cached_files() == before


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_call_still_binds(release):
    now, signatures = observe.signatures(), RELEASES[release]["signatures"]
    assert set(signatures) <= set(now)
    if release == "699903e":
        # The one default that has changed: kept workers served stale data unless the user vouched for them.
        loader = now["lit_prefetch.Loader"]
        now["lit_prefetch.Loader"] = [entry.replace("workers='auto'", "workers=True") for entry in loader]
    for name, released in signatures.items():
        by_position = [entry for entry in released if entry.startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name
        assert set(released) <= set(now[name]), name
        added = set(now[name]) - set(released)
        assert all(entry.startswith("KEYWORD_ONLY") and "=" in entry for entry in added), name


@pytest.mark.parametrize("home", sorted({home for golden in RELEASES.values() for home in golden["homes"]}))
def test_pickles_find_their_classes(home):
    module, name = home.split(":")
    assert isinstance(getattr(importlib.import_module(module), name), type)


def holds(now, released):
    if not isinstance(released, dict):
        return now == released
    return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in released.items())


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_config_key_keeps_its_default(release):
    now, files = observe.config(), RELEASES[release]["config"]
    assert [name for name, released in files.items() if not holds(now.get(name), released)] == []
