import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_prefetch import Loader
from lit_prefetch import samplers as s
from lit_prefetch.samplers.order import EpochSpec
from tests.helpers import Numbers, flat, plain
from tests.samplers.cases import CASES, DEPEND_ON_WORLD_SIZE

seeded = settings(derandomize=True, deadline=None, max_examples=60)
worlds = st.one_of(st.integers(1, 9), st.sampled_from([64, 1000, 1024]))


def draws(sampler, size, batch, world, drop_last=False):
    order, _ = sampler._plan_epoch(EpochSpec(Numbers(size), 7, 1, batch, 0, world, drop_last))
    steps = [[span.share(rank, world) for rank in range(world)] for span in order.walk()]
    assert len(steps) == order.steps
    return steps


@seeded
@given(
    st.sampled_from([s.Shuffle(), s.Sequential(), s.MultiLevel(), s.Weighted(replacement=False)]),
    st.integers(1, 5000),
    st.integers(1, 9),
    worlds,
)
def test_every_sample_once_and_a_batch_for_every_rank(sampler, size, batch, world):
    everything = [draw for step in draws(sampler, size, batch, world) for draw in step]
    assert all(1 <= len(draw.indices) <= batch for draw in everything)
    assert sorted(index for draw in everything if not draw.padding for index in draw.indices) == list(range(size))
    assert any(draw.padding for draw in everything) == (size < world or (batch == 1 and size % world > 0))


@seeded
@given(st.integers(1, 5000), st.integers(1, 9), worlds, st.booleans())
def test_buckets_on_any_ranks(size, batch, world, drop_last):
    steps = draws(s.AspectBuckets([(8, 16), (16, 8)]), size, batch, world, drop_last)
    served = [index for step in steps for draw in step if not draw.padding for index in draw.indices]
    assert len(set(served)) == len(served) and (drop_last or len(served) == size)
    for step in steps:
        assert len({(draw.size, index % 3 == 0) for draw in step for index in draw.indices}) == 1
        assert all(len(draw.indices) == batch if drop_last else 1 <= len(draw.indices) <= batch for draw in step)


@seeded
@given(st.integers(1, 5000), st.integers(1, 9), worlds, st.integers(1, 9), worlds, st.floats(0, 1))
def test_the_rest_of_an_epoch_at_any_other_size(size, batch, world, new_batch, new_world, part):
    before, _ = s.Shuffle()._plan_epoch(EpochSpec(range(size), 0, 0, batch, 0, world))
    after, _ = s.Shuffle()._plan_epoch(EpochSpec(range(size), 0, 0, new_batch, 0, new_world))
    done = list(itertools.islice(before.walk(), int(part * before.steps)))
    position = done[-1].stop if done else 0
    rest = list(after.walk(0, position))
    assert sorted(i for span in done + rest for i in span.take(span.start, span.stop)) == list(range(size))
    assert after.step_at(position) + len(rest) == after.steps


def loader(name, batch=4, **options):
    data, sampler = CASES[name]()
    return Loader(data, batch, sampler=sampler, **{"seed": 5, **options})


@pytest.mark.parametrize("name", [name for name in CASES if name not in DEPEND_ON_WORLD_SIZE])
def test_global_batches_and_augmentation_do_not_depend_on_the_world_size(name):
    ranks = [plain(list(loader(name, 2, rank=rank, world_size=2))) for rank in (0, 1)]
    assert [a + b for a, b in zip(*ranks, strict=True)] == plain(list(loader(name)))


@pytest.mark.parametrize("name", CASES)
def test_an_order_is_a_function_of_seed_and_epoch(name):
    counted, chosen = loader(name), loader(name)
    first, second = list(counted), list(counted)
    chosen.set_epoch(1)
    assert len(chosen) == len(second) and plain(list(chosen)) == plain(second)
    assert (flat(first) == flat(second)) == (name == "sequential")
    assert (flat(first) == flat(loader(name, seed=6))) == (name in ("sequential", "torch_generator"))


@pytest.mark.parametrize("name", CASES)
def test_a_state_resumes_at_every_step_without_loading_the_skipped(name):
    unbroken, batches, states = loader(name), [], []
    for _ in range(3):
        for batch in unbroken:
            batches.append(plain(batch))
            states.append(unbroken.state_dict())
    for done in range(1, len(batches) - 11):
        resumed = loader(name, seed=None)
        resumed.load_state_dict(states[done - 1])
        rest = list(itertools.islice(itertools.chain(resumed, resumed, resumed), 11))
        assert plain(rest) == batches[done : done + 11]
        assert sum(len(data._loaded) for data in resumed._source.settings.datasets().values()) == len(flat(rest))
