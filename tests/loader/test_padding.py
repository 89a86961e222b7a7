from collections import UserDict, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from lit_prefetch import DataError, Loader, pad_collate
from tests.helpers import assert_same, plain

Pair = namedtuple("Pair", "tokens labels")


def ones(*shape, dtype=torch.int64):
    return torch.ones(shape, dtype=dtype)


def test_tensors_are_padded_on_the_right_with_zeros():
    samples = [torch.arange(1, length + 1) for length in (3, 0, 5, 1)]
    assert_same(pad_collate(samples), pad_sequence(samples, batch_first=True))


def test_every_dimension_is_padded():
    assert pad_collate([ones(1, 2), ones(2, 1)]).tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]


def test_samples_of_one_size_give_torchs_batch():
    samples = [
        {"x": ones(2), "more": (n, 0.5, "text", np.float32(n), np.ones(2, np.uint8), [ones(), Pair(ones(1), True)])}
        for n in range(3)
    ]
    assert_same(pad_collate(samples), default_collate(samples))


def test_a_key_has_its_value_at_any_depth_unless_a_deeper_key_has_one():
    def sample(n):
        return UserDict(ids=ones(n), labels={"a": ones(n), "mask": ones(n)}, inner=[Pair(ones(n), ones(n))])

    batch = pad_collate([sample(1), sample(2)], padding_value={"labels": -100, "mask": 7})
    assert type(batch) is UserDict
    assert batch["ids"].tolist() == [[1, 0], [1, 1]]
    assert plain(batch["labels"]) == {"a": [[1, -100], [1, 1]], "mask": [[1, 7], [1, 1]]}
    assert batch["inner"][0].tokens.tolist() == [[1, 0], [1, 1]]
    assert batch["inner"][0].labels.tolist() == [[1, -100], [1, 1]]


@pytest.mark.parametrize(("value", "expected"), [(9, [9, 9]), ({1: -100}, [0, -100])])
def test_one_value_for_all_fields_or_one_for_a_position(value, expected):
    batch = pad_collate([(ones(1), ones(1)), (ones(2), ones(2))], padding_value=value)
    assert [field[0, 1].item() for field in batch] == expected


def test_lists_of_numbers_and_arrays_become_tensors():
    read_only = np.frombuffer(bytes([1, 2]), np.uint8)
    samples = [
        {"ids": [], "boxes": [], "words": [[1], [2, 3]], "bytes": read_only[::-1], "flags": [True]},
        {"ids": [4, 5], "boxes": [[0.5, 1.5]], "words": [[4]], "bytes": read_only[:1], "flags": []},
    ]
    expected = {
        "ids": torch.tensor([[0, 0], [4, 5]]),
        "boxes": torch.tensor([[[0, 0]], [[0.5, 1.5]]]),
        "words": torch.tensor([[[1, 0], [2, 3]], [[4, 0], [0, 0]]]),
        "bytes": torch.tensor([[2, 1], [1, 0]], dtype=torch.uint8),
        "flags": torch.tensor([[True], [False]]),
    }
    assert_same(pad_collate(samples), expected)


def test_a_list_of_texts_is_kept_for_each_sample():
    samples = [{"words": ["a"], "ids": [1]}, {"words": ["b", "c"], "ids": [2, 3]}, {"words": [], "ids": []}]
    assert pad_collate(samples)["words"] == [["a"], ["b", "c"], []]


def test_mixed_types_are_promoted_and_no_value_is_cut():
    assert pad_collate([ones(1), torch.tensor([0.5, 0.5])]).tolist() == [[1, 0], [0.5, 0.5]]


@pytest.mark.parametrize(
    ("samples", "value", "error", "message"),
    [
        ([{"y": ones(n, dtype=torch.uint8)} for n in (1, 2)], -100, ValueError, r"-100 does not fit sample\['y'\]"),
        ([ones(1), ones(2)], 0.5, ValueError, "0.5 does not fit"),
        ([ones(1), ones(2)], "[PAD]", TypeError, "must be a number"),
        ([ones(1), ones(2, 2)], 0, DataError, r"shapes \(1,\) and \(2, 2\)"),
        ([{"a": ones(1)}, {"b": ones(1)}], 0, DataError, r"keys \['a'\] .* keys \['b'\]"),
        ([{"a": ones(1)}, {"a": None}], 0, DataError, r"sample\['a'\] is None in sample 1"),
        ([[ones(1)], [ones(1), ones(1)]], 0, DataError, "length 1 .* length 2"),
        ([], 0, ValueError, "at least one sample"),
    ],
)
def test_what_cannot_be_padded_is_named(samples, value, error, message):
    with pytest.raises(error, match=message):
        pad_collate(samples, padding_value=value)


def test_a_key_that_no_sample_has_gets_a_warning():
    with pytest.warns(UserWarning, match=r"key 'label', but the samples have only \['labels'\]"):
        pad_collate([{"labels": ones(1)}], padding_value={"label": -100})


def test_default_collation_names_it_and_workers_run_it(forked):
    samples = [{"labels": ones(n)} for n in (1, 2)]
    with pytest.raises(DataError, match=r"lit_prefetch\.pad_collate"):
        list(Loader(samples, 2))
    collate = partial(pad_collate, padding_value={"labels": -100})
    assert plain(list(Loader(samples, 2, collate_fn=collate, num_workers=1))) == [{"labels": [[1, -100], [1, 1]]}]
