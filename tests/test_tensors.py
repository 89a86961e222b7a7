import numpy as np
import pytest
import torch
from scipy import sparse

from lit_prefetch.tensors import assign_, to_device, to_numpy, truncated_normal_


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float64", "complex64"])
def test_arrays_go_there_and_back_with_their_dtype(dtype):
    array = np.arange(6).astype(dtype)[::-1]
    moved = to_device({"a": [(array, "text", 3)], "names": np.array(["x"])}, "cpu")
    assert isinstance(moved["a"][0][0], torch.Tensor) and moved["a"][0][1:] == ("text", 3)
    back = to_numpy(moved)
    assert back["a"][0][0].dtype == dtype and np.array_equal(back["a"][0][0], array) and back["names"] == ["x"]


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.dok_matrix])
def test_sparse_matrices_stay_sparse(kind):
    dense = np.array([[0, 2], [3, 0]], np.int32)
    (tensor,) = to_device([kind(dense)], "cpu")
    assert tensor.is_sparse and tensor.dtype == torch.int32
    assert np.array_equal(to_numpy(tensor).toarray(), dense)


def test_odd_values():
    assert to_device(np.array([1, 2], ">i4"), "cpu").tolist() == [1, 2]
    assert to_device(np.ones(2), "meta").is_meta
    assert to_numpy(torch.ones(1, dtype=torch.bfloat16, requires_grad=True)).dtype == np.float32


def test_assign_is_in_place_and_can_swap():
    a, b = torch.nn.Parameter(torch.zeros(2)), torch.ones(2)
    assign_([a, b], [b, a])
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])
    assign_([a], [np.array([4, 5])])
    assert a.tolist() == [4, 5] and a.dtype == torch.float32


@pytest.mark.parametrize(("values", "message"), [([np.ones(2)], "2 targets"), ([np.ones(2), np.ones(1)], "shape")])
def test_a_refused_assignment_changes_nothing(values, message):
    targets = [torch.zeros(2), torch.zeros(2)]
    with pytest.raises(ValueError, match=message):
        assign_(targets, values)
    assert not targets[0].any()


def test_truncation_is_in_standard_deviations():
    values = truncated_normal_(torch.empty(50_000), 10, 0.1)
    assert 9.8 - 1e-5 <= values.min() < 9.81 and 10.19 < values.max() <= 10.2 + 1e-5
    assert values.std() == pytest.approx(0.088, abs=0.002)
    with pytest.raises(ValueError, match="low below high"):
        truncated_normal_(values, low=1, high=0)
