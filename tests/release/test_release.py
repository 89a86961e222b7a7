"""Orders, draws, stored formats and the public API are those of the release."""

import importlib
import json
from pathlib import Path

import pytest

from tests.release import observe

GOLDEN = json.loads((Path(__file__).parent / "golden.json").read_text())


@pytest.mark.parametrize("subject", ["orders", "crops", "draws", "states", "caches"])
def test_values_are_the_releases(subject):
    assert getattr(observe, subject)() == GOLDEN[subject]


def test_the_state_of_a_dali_loader():
    pytest.importorskip("nvidia.dali")
    assert observe.dali_state() == GOLDEN["dali_state"]


def test_every_released_call_still_binds():
    now = observe.signatures()
    assert set(GOLDEN["signatures"]) <= set(now)
    # The one default that has changed: kept workers served stale data unless the user vouched for them.
    now["lit_prefetch.Loader"] = [p.replace("workers='auto'", "workers=True") for p in now["lit_prefetch.Loader"]]
    for name, released in GOLDEN["signatures"].items():
        by_position = [entry for entry in released if entry.startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name
        assert set(released) <= set(now[name]), name
        added = set(now[name]) - set(released)
        assert all(entry.startswith("KEYWORD_ONLY") and "=" in entry for entry in added), name


@pytest.mark.parametrize("home", GOLDEN["homes"])
def test_pickles_find_their_classes(home):
    module, name = home.split(":")
    assert isinstance(getattr(importlib.import_module(module), name), type)


def holds(now, released):
    if not isinstance(released, dict):
        return now == released
    return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in released.items())


def test_every_released_config_key_keeps_its_default():
    now = observe.config()
    assert [name for name, released in GOLDEN["config"].items() if not holds(now.get(name), released)] == []
