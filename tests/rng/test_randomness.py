import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_prefetch._rng.generators import Generators
from lit_prefetch._rng.torch_modes import PrivateRandom
from lit_prefetch._utils import keys

DRAWS = [
    lambda: torch.rand(3),
    lambda: torch.randn(3),
    lambda: torch.randint(0, 9, (3,)),
    lambda: torch.randperm(9),
    lambda: torch.empty(3).uniform_(-1, 1),
    lambda: torch.normal(0.0, 1.0, (3,)),
    lambda: torch.bernoulli(torch.full((9,), 0.5)),
    lambda: torch.ones(9).multinomial(3),
    lambda: torch.rand_like(torch.ones(3)),
    lambda: torch.randn_like(torch.ones(3)),
    lambda: torch.randint_like(torch.ones(9), 2, 99),
    lambda: torch.nn.functional.dropout(torch.ones(30), 0.3),
    lambda: torch.nn.init.uniform_(torch.ones(3)),
    lambda: torch.distributions.Beta(1.0, 2.0).sample((3,)),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_private_draw_equals_a_seeded_one_and_leaves_torchs_generator(draw):
    torch.manual_seed(5)
    expected, state = draw(), torch.get_rng_state()
    with PrivateRandom(5):
        assert torch.equal(draw(), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_private_draw_is_made_on_the_default_device():
    with torch.device("meta"), PrivateRandom(1):
        assert torch.rand(2).is_meta
    with PrivateRandom(1), torch.device("meta"):
        assert torch.rand(2).is_meta
        assert torch.rand(2, device="cpu").is_cpu


def test_reseeding_inside_reaches_the_private_generator_only():
    state = torch.get_rng_state()
    with PrivateRandom(1):
        torch.manual_seed(7)
        saved, image = torch.get_rng_state(), torch.rand(2)
        torch.manual_seed(7)
        mask = torch.rand(2)
        torch.set_rng_state(saved)
        assert torch.equal(image, mask) and torch.equal(image, torch.rand(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.random.default_generator is torch.default_generator


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 2**63 - 1), st.integers(1, 300_000))
def test_a_permutation_is_one_however_it_is_read(key, size):
    whole = keys.Permutation(key, size)(0, size)
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(keys.Permutation(key, size)(size // 3, size // 2), whole[size // 3 : size // 2])


def test_a_large_shuffle_mixes_evenly():
    order = keys.Permutation(1, 200_000)(0, 200_000)
    assert abs(np.corrcoef(order, np.arange(200_000))[0, 1]) < 0.01
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01
    assert keys.keys_at(9, np.arange(3)).tolist() == [keys.key_at(9, n) for n in range(3)]


def test_a_capture_follows_every_change_to_numpy_and_random():
    """States are read again only if a generator's memory has changed. A cached normal is part of the state."""

    def restore_with_a_cached_normal():
        np.random.set_state((*np.random.get_state()[:3], 1, 0.5))

    generators = Generators.of_numpy_and_random()
    stock_bits = np.random.get_bit_generator()
    changes = [np.random.normal, np.random.normal, restore_with_a_cached_normal, np.random.rand, random.random]
    changes += [lambda: random.gauss(0, 1)] * 2 + [lambda: np.random.set_bit_generator(np.random.PCG64(0))]
    changes += [np.random.rand, lambda: np.random.set_bit_generator(stock_bits)]
    for change in changes:
        before = generators.capture()
        change()
        after = generators.capture()
        assert after != before
        expected = (np.random.normal(), random.gauss(0, 1))
        generators.restore(after)
        assert (np.random.normal(), random.gauss(0, 1)) == expected
        generators.restore(after)
