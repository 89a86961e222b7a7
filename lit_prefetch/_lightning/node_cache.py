"""Let the ranks of a node keep one cache of decoded images for each dataset."""

from lit_prefetch._core.traits import has_trait
from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch._workers import inspection
from lit_prefetch.datasets import ImageRecords


def _identity(data: ImageRecords) -> object:
    """Equal only for the same records. A fingerprint alone leaves out where they are."""
    if not len(data) or not has_trait(data.records, "known_code"):
        return None
    return type(data).__name__, len(data), data.fingerprint(), data.sample_path(0), data.sample_path(len(data) - 1)


def share_caches(loader: object, ranks: Collectives) -> None:
    """A collective. Each rank takes the first cache of the same records that it can open, which is its node's."""
    dataset = getattr(loader, "dataset", None)
    roots = dataset.values() if type(dataset) is dict else [dataset]
    images = {id(part): part for root in roots for part in inspection.parts(root) if isinstance(part, ImageRecords)}
    own = [(data.cache, key) for data in images.values() if data.cache is not None and (key := _identity(data))]
    everyones = [entry for rank in ranks.gather([(key, *cache.offer()) for cache, key in own]) for entry in rank]
    if not everyones:
        return
    chosen = []
    for cache, key in own:
        for other, path, name, _ in everyones:
            if other == key and (descriptor := cache.open_offer(path, name)) is not None:
                chosen.append((cache, name, descriptor))
                break
    budgets = [entry for rank in ranks.gather([(name, cache.budget) for cache, name, _ in chosen]) for entry in rank]
    for cache, name, descriptor in chosen:
        cache.attach(descriptor, sum(budget for other, budget in budgets if other == name))
