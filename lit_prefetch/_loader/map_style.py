"""Passes over a map-style dataset, in a sampler's order."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from lit_prefetch._loader.position import EpochProgress, SeedAndRanks
from lit_prefetch._loader.settings import Settings
from lit_prefetch._loader.staleness import ChangeWatch, inputs_key
from lit_prefetch._loader.workers.pool import WorkerPool
from lit_prefetch._loader.workers.tasks import BatchTask, Failure
from lit_prefetch._prefetch.deferred import Receiver, resolve
from lit_prefetch._prefetch.source import Cursor, Item, PassRequest
from lit_prefetch._utils.iterators import close, in_blocks, started
from lit_prefetch._utils.keys import derive
from lit_prefetch._utils.ranks import Gather
from lit_prefetch._utils.traits import BUILT_IN, has_trait
from lit_prefetch.datasets._identity import image_files
from lit_prefetch.samplers import Identity, Mixture, Weighted
from lit_prefetch.samplers.columns import has_unlabelled_samples
from lit_prefetch.samplers.mixture import MixedOrder, Phases
from lit_prefetch.samplers.order import EpochSpec, Flat, GlobalBatch, Order, PaddedForRanks
from lit_prefetch.samplers.user_sampler import UserSampler

# How many indices go into an order's hash. It is part of the stored format.
_HASHED_INDICES = 16
# How many steps the ranks compare, to see that a user's sampler gives them one order.
_COMPARED_STEPS = 4
_STEPS_PLANNED_AT_ONCE = 16
_ADVICE_FOR_EVALUATION = "fix or remove it, as evaluation samples are never replaced"


def _hash_of(steps: Iterable[GlobalBatch]) -> int:
    indices = (index for step in steps for index in step.take(step.start, step.stop).tolist())
    return derive(*map(str, itertools.islice(indices, _HASHED_INDICES)))


class _EpochPlan(NamedTuple):
    # The plan holds while this stays the same. It covers the epoch, the sizes and the ranks.
    key: object
    # The same for the sampler's inputs. It is slower to make.
    inputs_key: object
    order: Order
    # The spec by which the ranks take their shares of the order.
    spec: EpochSpec


class _Step(NamedTuple):
    """What is known of this rank's batch before it is loaded."""

    task: BatchTask
    transform_seed: int
    after: Cursor
    is_uneven: bool


class MapStylePasses:
    """An epoch's order is made when its pass opens. One made earlier is used only if it is sure to be the same."""

    def __init__(self, settings: Settings, seed_and_ranks: SeedAndRanks, progress: EpochProgress) -> None:
        self._progress = progress
        self._settings = settings
        self._seed_and_ranks = seed_and_ranks
        self._recent_plans: list[_EpochPlan] = []
        self._running_plans: list[_EpochPlan] = []
        # For the latest pass that started at the beginning, by the plan's key.
        self._order_hashes: dict[object, int] = {}
        # For the ids of the sampler and the dataset.
        self._has_unlabelled: dict[tuple[int, int], bool] = {}

    def length(self, epoch: int) -> int | None:
        sampler = self._settings.sampler
        spec = self._spec(Cursor(epoch))
        sharding_spec = sampler._sharding_spec(spec)
        if isinstance(sampler, UserSampler) and sampler._draws_lazily():
            return None
        if self._running_plan(_key_of(spec)) is None and not self._settings.pad_ranks:
            steps = sampler._count_steps(sharding_spec)
            if steps is not None:
                return steps
        return self._plan(Cursor(epoch)).order.steps

    def step_at(self, cursor: Cursor) -> int | None:
        return None if cursor.position is None else self._plan(cursor).order.step_at(cursor.position)

    def batches_of_indices(self, cursor: Cursor) -> Iterator[list[Any]]:
        plan = self._plan(cursor)
        if plan.order.steps is None:
            raise TypeError("this order has no length")
        order, _ = self._continued(plan.order, Cursor(cursor.epoch))
        return (step.share(plan.spec.rank, plan.spec.world_size).indices for step in order.walk())

    def describe_order(self, cursor: Cursor) -> tuple[str, int]:
        sampler = self._settings.sampler
        world_size = self._seed_and_ranks.world_size
        sharing_ranks = sampler._sharding_spec(self._spec(cursor)).world_size
        name = repr(self._settings.sampler)
        if sharing_ranks < world_size and not sampler._is_pure_function():
            name += f" on {world_size} ranks"  # The sampler shards by itself, so a position is one rank's.
        if self._skips_unlabelled():
            name += " with -1 as no class"  # Earlier releases took it for one, and so had another order.
        return name, sharing_ranks

    def _skips_unlabelled(self) -> bool:
        sampler = self._settings.sampler
        dataset = self._settings.dataset
        if not isinstance(sampler, Identity) and not (isinstance(sampler, Weighted) and sampler.weights is None):
            return False
        key = (id(sampler), id(dataset))
        if key not in self._has_unlabelled:
            self._has_unlabelled = {key: has_unlabelled_samples(dataset, sampler.labels)}
        return self._has_unlabelled[key]

    def order_hash(self, cursor: Cursor) -> int | None:
        sampler = self._settings.sampler
        if sampler._is_pure_function() or isinstance(sampler, Mixture) or not cursor.step:
            return None
        spec = self._spec(cursor)
        if sampler._sharding_spec(spec).world_size < self._seed_and_ranks.world_size:
            return None  # These orders may differ by rank.
        known = self._order_hashes.get(_key_of(spec))
        if known is not None:
            return known
        return _hash_of(itertools.islice(self._plan(cursor).order.walk(), _HASHED_INDICES))

    def open(self, pool: WorkerPool, request: PassRequest) -> Iterator[Item]:
        return started(self._items(pool, request))

    def _items(self, pool: WorkerPool, request: PassRequest) -> Iterator[Item | None]:
        cursor = request.cursor
        rank, world_size = self._seed_and_ranks.ranks
        plan = self._plan(cursor, is_opening=True)
        spec = plan.spec
        # If a user's sampler does the sharding, every rank counts positions from 0. So each needs its own key.
        shards_itself = spec.world_size < world_size and not self._settings.sampler._is_pure_function()
        key = derive(spec.seed, "sample", cursor.epoch, request.training, rank if shards_itself else "all")

        order, phases = self._continued(plan.order, cursor)
        steps = self._rank_steps(self._global_steps(plan, order, request), spec, key, request)
        if self._settings.sampler._is_pure_function():
            steps = in_blocks(steps, _STEPS_PLANNED_AT_ONCE)
        for_tasks, for_items = itertools.tee(steps)
        tasks: Iterator[BatchTask] = map(attrgetter("task"), for_tasks)
        # With `persistent_workers=True` the user says that the data does not change.
        if isinstance(request.watch, ChangeWatch) and self._settings.persistent_workers is not True:
            tasks = map(partial(self._watch_files, request.watch), tasks)
        results = pool.run(tasks, derive(key, "workers", rank))
        self._running_plans.append(plan)
        try:
            yield None
            for loaded, step in zip(results, for_items, strict=False):
                if isinstance(loaded, Failure):
                    yield Item(None, error=loaded.error)
                    continue
                resolves = loaded.has_deferred and request.receiver is Receiver.HOST
                yield Item(
                    resolve(loaded.take_data()) if resolves else loaded.take_data(),
                    seed=step.transform_seed,
                    state=step.after,
                    samples=len(step.task.batch.indices),
                    indices=loaded.indices,
                    padding=step.task.batch.padding,
                    is_uneven=step.is_uneven,
                    extra=phases,
                    replaced=loaded.replaced,
                    retried_reads=loaded.retried_reads,
                )
        finally:
            self._running_plans = [other for other in self._running_plans if other is not plan]
            close(results)

    def _continued(self, order: Order, cursor: Cursor) -> tuple[Order, Phases | None]:
        """Make a mixture's sources go on from where any earlier weights left them."""
        if not isinstance(order, MixedOrder):
            return order, None
        phases = self._progress.phase_log.phases.going_on(order.blend, cursor.epoch, cursor.step)
        return order.after(phases.ended), phases

    def _rank_steps(
        self, steps: Iterator[GlobalBatch], spec: EpochSpec, key: int, request: PassRequest
    ) -> Iterator[_Step]:
        settings = self._settings
        cursor = request.cursor
        replaces = settings.replaces_any_sample or (request.training and settings.max_bad_samples > 0)
        advice = "fix it or set max_bad_samples" if request.training else _ADVICE_FOR_EVALUATION
        for number, step in enumerate(steps, cursor.step + 1):
            share = step.share(spec.rank, spec.world_size)
            task = BatchTask(
                share, key, cursor.epoch, replaces_bad_samples=replaces, advice=advice, receiver=request.receiver
            )
            yield _Step(
                task,
                transform_seed=derive(key, "device", share.position) if request.has_transform else 0,
                after=Cursor(cursor.epoch, cursor.lap, number, step.after),
                is_uneven=step.is_uneven(spec.world_size),
            )

    def _watch_files(self, watch: ChangeWatch, task: BatchTask) -> BatchTask:
        if watch.is_open:
            watch.add(image_files(self._settings.datasets()[task.batch.source], task.batch.indices))
        return task

    def _global_steps(self, plan: _EpochPlan, order: Order, request: PassRequest) -> Iterator[GlobalBatch]:
        """Return the steps that the pass will take. This is a collective if the sampler is a user's."""
        cursor = request.cursor
        steps = order.walk(cursor.step, cursor.position)
        if self._settings.sampler._is_pure_function():
            return itertools.islice(steps, request.limit)
        if not cursor.step:
            # Hash the order now, as a sampler without a length cannot be walked a second time.
            first = list(itertools.islice(steps, _HASHED_INDICES))
            self._order_hashes = {plan.key: _hash_of(first)}
            steps = itertools.chain(first, steps)
        steps = itertools.islice(steps, request.limit)
        if request.gather is not None and plan.spec.world_size > 1:
            return self._checked_across_ranks(steps, request.gather)
        return steps

    def _checked_across_ranks(self, steps: Iterator[GlobalBatch], gather: Gather) -> Iterator[GlobalBatch]:
        first = list(itertools.islice(steps, _COMPARED_STEPS))
        own_hash = derive(*(str(step.take(step.start, step.stop).tolist()) for step in first))
        if len(set(gather(own_hash))) > 1:
            raise ValueError(
                f"{self._settings.sampler!r} gives each rank another order, so it cannot be sharded. Let it draw from "
                "torch, numpy or random, or from one seed; if it shards by itself, give it a `num_replicas`."
            )
        return itertools.chain(first, steps)

    def _spec(self, cursor: Cursor) -> EpochSpec:
        settings = self._settings
        if settings.sampler._is_pure_function() and not isinstance(settings.dataset, Sized):
            raise TypeError(f"{type(settings.dataset).__name__} has no __len__; add one, or pass a torch sampler")
        seed = self._seed_and_ranks.seed_of(cursor)
        rank, world_size = self._seed_and_ranks.ranks
        batch_size = settings.batch_size or 1
        return EpochSpec(settings.dataset, seed, cursor.epoch, batch_size, rank, world_size, settings.drop_last)

    def _running_plan(self, key: object) -> _EpochPlan | None:
        return next((plan for plan in self._running_plans if plan.key == key), None)

    def _plan(self, cursor: Cursor, is_opening: bool = False) -> _EpochPlan:
        sampler = self._settings.sampler
        spec = self._spec(cursor)
        key = _key_of(spec)
        running = None if is_opening or sampler._draws_lazily() else self._running_plan(key)
        if running is not None:
            return running
        sampler._prepare_order(spec)
        inputs = inputs_key(sampler, spec.dataset) if sampler._is_pure_function() else None
        # A user's sampler may depend on more than we can see, so a pass that opens plans it anew.
        may_reuse = not sampler._draws_lazily() and (not is_opening or has_trait(sampler, BUILT_IN))
        if may_reuse:
            for plan in reversed(self._recent_plans):
                if plan.key == key and plan.inputs_key == inputs:
                    return plan
        order, sharding_spec = sampler._plan_epoch(spec)
        pads = self._settings.pad_ranks and sharding_spec.world_size > 1
        if pads and type(order) is Flat and order.size:
            order = PaddedForRanks(sharding_spec, order.size, order.take)
        plan = _EpochPlan(key, inputs, order, sharding_spec)
        # Keep the one before too: the next epoch may be planned while this one runs.
        before = [old for old in self._recent_plans[-1:] if old.spec.dataset is spec.dataset]
        self._recent_plans = [*before, plan]
        return plan


def _key_of(spec: EpochSpec) -> object:
    size = len(spec.dataset) if isinstance(spec.dataset, Sized) else None
    return id(spec.dataset), size, spec.seed, spec.epoch, spec.batch_size, spec.rank, spec.world_size, spec.drop_last
