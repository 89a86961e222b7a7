"""Orders, draws, stored formats and the public API are those of each release."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.app.jobs import checkpoint_in, score, write_colours
from tests.helpers import plain
from tests.release import checkpoints, observe, stored

HERE = Path(__file__).parent
RELEASES = {name: json.loads((HERE / f"{name}.json").read_text()) for name in ("699903e", "237de29", "3291cf8")}

# The changelog has the upgrade step of each.
CHANGED_DEFAULTS = {
    (name, f"KEYWORD_ONLY {argument}={then!r}"): f"KEYWORD_ONLY {argument}={now!r}"
    for name, argument, then, now in [
        ("Loader", "persistent_workers", True, "auto"),
        ("RandomResizedCrop", "reduced_decode", True, False),
        ("CenterCrop", "reduced_decode", True, False),
        ("Resize", "reduced_decode", True, False),
        ("TokenFiles", "dtype", "uint16", None),
    ]
}


@pytest.mark.parametrize("subject", ["orders", "crops", "draws", "states", "caches"])
def test_values_are_the_releases(subject):
    now = getattr(observe, subject)()
    for release, golden in RELEASES.items():
        assert now == golden[subject], release


@pytest.mark.parametrize("release", RELEASES)
def test_the_state_of_a_dali_loader(release):
    pytest.importorskip("nvidia.dali")
    assert observe.dali_state() == RELEASES[release]["dali_state"]


@pytest.mark.parametrize("release", ["237de29", "3291cf8"])
def test_datasets_open_whole_beside_a_releases_indexes_and_caches(release):
    shutil.unpack_archive(HERE / f"{release}.zip")
    assert stored.samples() == json.loads(Path("samples.json").read_text())


def test_no_cached_file_that_has_a_check_is_made_again():
    shutil.unpack_archive(HERE / "3291cf8.zip")
    before = stored.cached_files()
    formats = "copy-v1 parquet-images-v1 parquet-rows-v1 reads-v1 tar-index-v1 text-scan-v2".split()
    assert sorted({name.partition("/")[0] for name in before}) == formats
    assert sum(name.startswith("tar-index-v1") for name in before) == 1  # The other shard has its .lpidx.
    stored.samples()
    assert stored.cached_files() == before


@pytest.mark.parametrize("name", checkpoints.SETUPS)
def test_a_checkpoint_of_3291cf8_goes_on_as_the_unbroken_run(name):
    torch.manual_seed(0)
    if torch.nn.functional.dropout(torch.ones(6)).tolist() != [0, 0, 2, 0, 0, 0]:
        pytest.skip("this torch's dropout draws other numbers than the one that wrote the checkpoint")
    unbroken, _ = checkpoints.fit(name)
    resumed, _ = checkpoints.fit(name, seed=1, ckpt_path=HERE / f"3291cf8/{name}.ckpt")
    assert resumed.seen["train"] == unbroken.seen["train"][checkpoints.STOP :]
    # Another machine's arithmetic made the first steps.
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


def test_a_prefetchers_state_of_3291cf8_gives_the_rest_of_its_pass():
    saved = torch.load(HERE / "3291cf8/prefetcher.pt", weights_only=True)
    with checkpoints.prefetcher(seed=1) as resumed:
        resumed.load_state_dict(saved["state"])
        assert plain(list(resumed)) == saved["rest"]


def test_the_commands_checkpoint_of_3291cf8_brings_its_settings(cli):
    write_colours("colours")
    job = [*checkpoints.JOB, f"ckpt_path={HERE}/3291cf8/command.ckpt"]
    assert score(cli("validate", *job)[0], "val_top1") == 1
    output, _ = cli(*job, "data.batch_size=9", "trainer.max_epochs=6")
    assert checkpoint_in(output).endswith("epoch=5-step=36.ckpt")


def is_documented(label):
    owner, name = label.split(".")[-2:]
    return not owner[0].isupper() or name in observe.DOCUMENTED_MEMBERS


@pytest.mark.parametrize("release", RELEASES)
def test_every_documented_call_still_binds(release):
    now = observe.signatures()
    signatures = {label: value for label, value in RELEASES[release]["signatures"].items() if is_documented(label)}
    assert set(signatures) <= set(now)
    for name, released in signatures.items():
        released = [CHANGED_DEFAULTS.get((name.rpartition(".")[2], entry), entry) for entry in released]
        by_position = [entry for entry in released if entry.startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name
        assert set(released) <= set(now[name]), name
        added = set(now[name]) - set(released)
        assert all(entry.startswith("KEYWORD_ONLY") and "=" in entry for entry in added), name


def holds(now, released):
    if not isinstance(released, dict):
        return now == released
    return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in released.items())


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_config_key_keeps_its_default(release):
    now, files = observe.config(), copy.deepcopy(RELEASES[release]["config"])
    if "data/token_files.yaml" in files:  # See CHANGED_DEFAULTS.
        files["data/token_files.yaml"]["dtype"] = None
    assert [name for name, released in files.items() if not holds(now.get(name), released)] == []
