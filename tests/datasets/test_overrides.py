"""Overrides of methods, and uses of attributes, that the docs do not show. A release does not freeze these."""

import warnings

import pytest

from lit_prefetch import Loader, datasets, samplers
from tests.helpers import plain
from tests.release.test_subclasses import CROP, two_epochs


def test_true_overrides_are_still_called(folder):
    class Labels(datasets.ImageFolder):
        def load(self, index, defer=False):
            return super().load(index, defer)[1]

        def fingerprint(self):
            return "second version"

    class Whole(samplers.Sequential):
        def is_sharded(self, world_size):
            return False

    loader = Loader(Labels(folder), 12, sampler=Whole(), rank=1, world_size=2)
    assert plain(list(loader)) == [[0] * 6 + [1] * 6]
    assert two_epochs(Labels(folder))[1] != two_epochs(datasets.ImageFolder(folder, CROP))[1]


def test_a_method_that_may_or_may_not_be_an_override_is_named_once():
    class Prepared(samplers.Sequential):
        def prepare(self, labels):
            raise AssertionError("the subclass's helper was called")

    with pytest.warns(UserWarning, match=r"does not call .*Prepared.prepare.*use \(self, spec\)"):
        list(Loader(range(4), sampler=Prepared()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert plain(list(Loader(range(4), 4, sampler=Prepared()))) == [[0, 1, 2, 3]]


def test_records_and_cache_can_still_be_read_and_replaced(folder):
    data = datasets.ImageFolder(folder, CROP, "1MB")
    other = datasets.ImageFolder(folder, CROP, classes=["dog", "cat"])
    assert data.cache.budget == 1_000_000
    data.cache = None
    data.records = other.records
    assert data.cache is None
    assert data[0][1] == data.targets[0] == data.records.label(0) == 1
