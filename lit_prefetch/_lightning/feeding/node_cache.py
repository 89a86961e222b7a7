"""Let the ranks of a node keep one cache of decoded images for each dataset."""

from lit_prefetch._core import dataset_parts
from lit_prefetch._core.traits import BUILT_IN, has_trait
from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch.datasets.image_records import ImageRecords, image_reader


def _identity(dataset: ImageRecords) -> object:
    """Return a value that is equal only for the same records. A fingerprint alone leaves out where they are."""
    records = image_reader(dataset).records
    if not len(records) or not has_trait(records, BUILT_IN):
        return None
    ends = (dataset.sample_path(0), dataset.sample_path(len(records) - 1))
    return type(dataset).__name__, len(records), records.fingerprint(), ends


def share_caches(loader: object, ranks: Collectives) -> None:
    """A collective. Each rank takes the first cache of the same records that it can open, which is its node's."""
    dataset = getattr(loader, "dataset", None)
    roots = dataset.values() if type(dataset) is dict else [dataset]
    images = {id(part): part for root in roots for part in dataset_parts.parts(root) if isinstance(part, ImageRecords)}
    own = []
    for part in images.values():
        cache = image_reader(part).cache
        if cache is not None and (key := _identity(part)):
            own.append((cache, key))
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
