import threading

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lit_prefetch import CombinedSources, Loader
from tests.helpers import Numbers, ids, nothing_left, plain


def pairs():
    return DataLoader(TensorDataset(torch.zeros(8, 3), torch.arange(8)), 2)


def test_sources_merge_with_their_renames():
    sources = {"pairs": pairs(), "named": [{"x": n} for n in range(4)], "bare": Loader(Numbers(8), 2)}
    with nothing_left():
        batches = list(combined := CombinedSources(sources, rename={"pairs": {0: "image", 1: "label"}}))
    assert len(combined) == len(batches) == 4 and list(batches[3]) == ["image", "label", "x", "bare"]
    assert (batches[3]["label"].tolist(), batches[3]["x"], ids(batches[3]["bare"])) == ([6, 7], 3, [6, 7])


def test_a_clash_or_a_wrong_rename_is_an_error():
    with nothing_left(), pytest.raises(ValueError, match="'a' and 'b' both have a field 0"):
        list(CombinedSources({"a": pairs(), "b": pairs()}))
    with pytest.raises(ValueError, match="typo"):
        list(CombinedSources({"a": pairs()}, rename={"a": {"typo": "x"}}))


def test_each_source_has_its_own_thread():
    barrier = threading.Barrier(2, timeout=20)
    assert len(list(CombinedSources({name: (barrier.wait() for _ in range(3)) for name in "ab"}))) == 3


def test_fields_consume_nothing():
    combined = CombinedSources({"once": (torch.full((2, 5), n) for n in range(3)), "b": Loader(Numbers(6), 2)})
    assert combined.fields == {"once": ((2, 5), torch.int64), "b": ((2, 3), torch.float32)}
    assert combined.batch_size == 2
    assert [(int(batch["once"][0, 0]), ids(batch["b"])) for batch in combined] == [
        (0, [0, 1]),
        (1, [2, 3]),
        (2, [4, 5]),
    ]


def test_a_reset_in_mid_epoch():
    combined = CombinedSources({"a": Loader(Numbers(8), 2, True), "b": DataLoader(Numbers(8), 2, True)})
    with nothing_left():
        batches = iter(combined)
        start = plain([next(batches), next(batches)])
        combined.reset()
        again = plain(list(batches))
    assert again[:2] == start and len(again) == 4 and plain(list(combined)) != again


def test_unequal_lengths_are_reported():
    with pytest.warns(UserWarning, match="after 2 batches"):
        assert len(list(CombinedSources({"a": [1, 2], "b": [1, 2, 3]}))) == 2
