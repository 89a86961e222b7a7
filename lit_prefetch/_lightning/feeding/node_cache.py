"""Let the ranks of a node keep one cache of decoded images for each dataset."""

from typing import NamedTuple, TypeVar

from lit_prefetch._core.traits import BUILT_IN, has_trait
from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch._lightning.loader_datasets import image_datasets_of
from lit_prefetch.datasets.image_records import ImageRecords, image_reader
from lit_prefetch.images.cache import ImageCache

T = TypeVar("T")


def _identity(dataset: ImageRecords) -> object:
    """Return a value that is equal only for the same records. A fingerprint alone leaves out where they are."""
    records = image_reader(dataset).records
    if not len(records) or not has_trait(records, BUILT_IN):
        return None
    ends = (dataset.sample_path(0), dataset.sample_path(len(records) - 1))
    return type(dataset).__name__, len(records), records.fingerprint(), ends


class _Offer(NamedTuple):
    """How another rank of the node can open a cache."""

    identity: object
    path: str
    name: int


def _own_caches(loader: object) -> list[tuple[ImageCache, object]]:
    """Return the caches of the loader's datasets that can be shared, each with the identity of its records."""
    distinct = {id(dataset): dataset for dataset in image_datasets_of(loader)}
    caches = []
    for dataset in distinct.values():
        cache = image_reader(dataset).cache
        identity = None if cache is None else _identity(dataset)
        if cache is not None and identity is not None:
            caches.append((cache, identity))
    return caches


def _gather_all(ranks: Collectives, values: list[T]) -> list[T]:
    return [value for of_one_rank in ranks.gather(values) for value in of_one_rank]


def share_caches(loader: object, ranks: Collectives) -> None:
    """A collective. Each rank takes the first cache of the same records that it can open, which is its node's."""
    own = _own_caches(loader)
    offers = _gather_all(ranks, [_Offer(identity, *cache.offer()) for cache, identity in own])
    if not offers:
        return
    chosen = []
    for cache, identity in own:
        for offer in offers:
            descriptor = cache.open_offer(offer.path, offer.name) if offer.identity == identity else None
            if descriptor is not None:
                chosen.append((cache, offer.name, descriptor))
                break
    budgets = _gather_all(ranks, [(name, cache.budget) for cache, name, _ in chosen])
    for cache, name, descriptor in chosen:
        cache.attach(descriptor, sum(budget for other, budget in budgets if other == name))
