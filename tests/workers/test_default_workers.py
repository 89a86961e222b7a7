"""Workers that the user did not ask for."""

import os
import resource
import threading
from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import get_worker_info

from lit_prefetch import Loader
from tests.loading.test_loader import Computed

pytestmark = pytest.mark.usefixtures("forked")


@contextmanager
def room_for_files(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_labels_that_are_kept_hold_no_file():
    with room_for_files(64):
        loader = Loader(
            Computed(lambda n: {"x": torch.zeros(2), "y": n}, 400), num_workers="auto", worker_type="process"
        )
        labels = [batch["y"] for batch in loader]
    assert torch.cat(labels).tolist() == list(range(400))


def test_small_tensors_arrive_as_they_were():
    def make(index):
        whole = torch.arange(12, dtype=torch.bfloat16).view(3, 4)
        return whole, whole.T[1:], torch.tensor(True), torch.empty(0, 2), torch.tensor([1j])

    whole, view, *others = next(iter(Loader(Computed(make), None, num_workers=1)))
    for got, expected in zip([whole, view, *others], make(0), strict=True):
        torch.testing.assert_close(got, expected, check_stride=True)
    assert view.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


def test_large_tensors_that_are_kept_give_an_error_that_names_the_option():
    with pytest.raises((RuntimeError, OSError), match="num_workers=0"), room_for_files(64):
        list(Loader(Computed(lambda n: torch.zeros(10_000), 1000), num_workers="auto", worker_type="process"))


def needs_the_main_process(index):
    assert get_worker_info() is None, "Cannot re-initialize CUDA in forked subprocess"


@pytest.mark.parametrize("make", [needs_the_main_process, lambda _: threading.Lock(), lambda _: os._exit(3)])
def test_any_error_names_the_option_only_if_the_user_did_not_set_it(make):
    with pytest.raises(Exception, match="num_workers is 'auto'; num_workers=0 loads it in this process"):
        list(Loader(Computed(make), None, num_workers="auto"))
    with pytest.raises(Exception, match=r"CUDA|pickle|exited") as raised:
        list(Loader(Computed(make), None, num_workers=1))
    assert "num_workers=0" not in str(raised.value)
