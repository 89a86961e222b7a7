import os

import pytest
import torch
from torch.utils.data import DataLoader

from lit_prefetch._autoload import for_lightning
from lit_prefetch._lightning.options import Options
from lit_prefetch._storage.disk_cache import cache_folder
from tests.helpers import Numbers, Recorder, trainer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1", (None, "cpu", False)),
        ("cache=auto", ("auto", "cpu", False)),
        ("1, Cache=2MB, decode=gpu, resume,", (2_000_000, "gpu", True)),
        ("resume=true", (None, "cpu", True)),
        ("resume=0", (None, "cpu", False)),
    ],
)
def test_options(text, expected):
    os.environ["LIT_PREFETCH"] = text
    options = Options.of(*for_lightning())
    assert (options.cache and options.cache.size, options.decode, options.resume) == expected


def test_an_unchanged_script_gets_them(capsys):
    os.environ["LIT_PREFETCH"] = "cache=1MB,resume"
    (runner := trainer()).fit(Recorder(), DataLoader(Numbers(4)))
    runner.save_checkpoint("last.ckpt")
    assert "The cache was not used" in capsys.readouterr().out
    assert "lit_prefetch_resume" in torch.load("last.ckpt")


@pytest.mark.parametrize("text", ["cach=1", "cache", "cache=lots", "decode=tpu", "resume=maybe", "cache=auto resume"])
def test_a_wrong_option_is_named(text):
    os.environ["LIT_PREFETCH"] = text
    with pytest.raises(ValueError, match="LIT_PREFETCH"):
        for_lightning()


@pytest.mark.parametrize("size", ["auto", "8GB"])
@pytest.mark.parametrize("use", [for_lightning, cache_folder])
def test_a_size_in_place_of_the_cache_folder_is_refused(size, use):
    os.environ.update(LIT_PREFETCH="1", LIT_PREFETCH_CACHE=size)
    with pytest.raises(ValueError, match=f"LIT_PREFETCH=cache={size}"):
        use()
    assert os.listdir() == []
