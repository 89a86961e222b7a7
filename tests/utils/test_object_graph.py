"""Every search of a user's objects only looks."""

import pytest
import torch

from lit_prefetch._loader.staleness import attributes_key
from lit_prefetch._prefetch.draw_watch import may_draw
from lit_prefetch._utils.object_graph import reachable, tensors_inside

touched = []


class Lazy:
    """As a lazy proxy does, it would load its target at any use."""

    def __init__(self):
        self.tensor = torch.zeros(1)

    def __getattribute__(self, name):
        touched.append(name)
        return object.__getattribute__(self, name)


class Rows:
    def __init__(self):
        self.source = Lazy()
        self.others = [Lazy()]

    def __getitem__(self, index):
        return self.source.tensor, self.others


@pytest.mark.parametrize(
    "search", [attributes_key, tensors_inside, lambda rows: may_draw([rows]), lambda rows: list(reachable([rows]))]
)
def test_a_search_runs_no_code_of_the_objects(search):
    rows = Rows()
    touched.clear()
    search(rows)
    assert touched == []


def test_tensors_are_found_behind_a_proxy():
    assert len(tensors_inside(Rows())) == 2
