import weakref

import pytest
import torch.distributed as dist

from lit_prefetch._utils import ranks


@pytest.fixture
def gloo(tmp_path, monkeypatch):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    monkeypatch.setattr(ranks, "has_several_ranks", lambda: True)
    yield
    dist.destroy_process_group()


def test_a_gather_leaves_no_tensor_for_gloos_thread_to_free(gloo, monkeypatch):
    """That thread takes a lock of the interpreter to free one, and a worker that is forked meanwhile hangs."""
    used = []
    all_gather = dist.all_gather

    def noting(outputs, own, *arguments, **options):
        used.extend(weakref.ref(tensor) for tensor in (own, *outputs))
        return all_gather(outputs, own, *arguments, **options)

    monkeypatch.setattr(dist, "all_gather", noting)
    assert ranks.gather({"a": [1, 2]}) == [{"a": [1, 2]}]
    dist.barrier()  # The thread is now done with the gather.
    assert [tensor() is not None for tensor in used] == [True] * 4
