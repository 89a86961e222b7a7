"""The table lookup: in torch, as a device runs it, and in the kernel."""

import pytest
import torch
from torch.profiler import profile

from lit_prefetch.images import lookup
from lit_prefetch.images._backends.pillow import PillowBackend
from lit_prefetch.images._table import Table

TABLE = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def without_the_kernel(monkeypatch):
    monkeypatch.setattr(lookup, "cpu_backend", PillowBackend)


@pytest.mark.usefixtures("without_the_kernel")
@pytest.mark.parametrize("planar", [True, False])
@pytest.mark.parametrize("count", [0, 1, 7, 19])
def test_each_value_is_its_channels_entry(count, planar):
    pixels = torch.randint(0, 256, (count, 5, 4, 3), dtype=torch.uint8)
    out = lookup.look_up(pixels, TABLE, planar)
    assert torch.equal(out, torch.stack([TABLE[c][pixels[..., c].long()] for c in range(3)], 1))
    assert out.is_contiguous(memory_format=torch.contiguous_format if planar else torch.channels_last)


@pytest.mark.usefixtures("without_the_kernel")
@pytest.mark.parametrize("planar", [True, False])
def test_it_allocates_little_more_than_the_result(planar):
    pixels = torch.randint(0, 256, (64, 32, 32, 3), dtype=torch.uint8)
    with profile(profile_memory=True) as profiled:
        out = lookup.look_up(pixels, TABLE, planar)
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profiled.events())
    assert out.nbytes <= allocated < 1.15 * out.nbytes


@pytest.mark.parametrize("planar", [True, False])
@pytest.mark.parametrize("error", [0, 1])
def test_a_formula_never_overrules_the_table(planar, error):
    table = Table.of_scaling(1, 255).normalized([0.5, 0.4, 0.3, 0.2, 0.3, 0.7])
    entries = torch.from_numpy(table.values())
    entries[2, 255] += error
    pixels = (torch.arange(2 * 17 * 19 * 3) % 256).to(torch.uint8).view(2, 17, 19, 3)
    out = lookup.look_up(pixels, entries, planar, table.formula)
    assert torch.equal(out, torch.stack([entries[c][pixels[..., c].long()] for c in range(3)], 1))
