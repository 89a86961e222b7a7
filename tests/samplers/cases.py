"""One of each sampler, with data that suits it."""

import torch
from torch.utils.data import BatchSampler, RandomSampler

from lit_prefetch import samplers as s
from tests.helpers import Numbers


class InFiles(Numbers):
    @property
    def records_per_file(self):
        return [3, 0, self.size - 12, 1, 8]

    records_per_group = records_per_file


def forty():
    return Numbers(40, noisy=True)


def sources():
    return {"small": Numbers(5, True), "large": Numbers(50, True, first=100)}


CASES = {
    "shuffle": lambda: (forty(), s.Shuffle()),
    "sequential": lambda: (forty(), s.Sequential()),
    "replicated": lambda: (forty(), s.Replicated()),
    "multi_fold": lambda: (Numbers(19, True), s.MultiFold(2)),
    "multi_level": lambda: (InFiles(40, True), s.MultiLevel(files_at_once=2)),
    "multi_level_steps": lambda: (InFiles(27, True), s.MultiLevel(files_at_once=2, steps_per_epoch=10)),
    "mixture": lambda: (sources(), s.Mixture({"small": 3, "large": 1}, steps_per_epoch=10)),
    "mixture_free": lambda: (sources(), s.Mixture({"small": 1, "large": 1}, keep_order=False, steps_per_epoch=10)),
    "mixture_nested": lambda: (
        sources(),
        s.Mixture({"small": 1, "large": 1}, samplers={"small": RandomSampler, "large": s.Identity(2)}),
    ),
    "weighted": lambda: (forty(), s.Weighted()),
    "identity": lambda: (forty(), s.Identity(2)),
    "buckets": lambda: (forty(), s.AspectBuckets([(8, 16), (16, 8)])),
    "torch_factory": lambda: (forty(), RandomSampler),
    "torch_generator": lambda: (forty(), RandomSampler(range(40), generator=torch.Generator().manual_seed(1))),
    "torch_batches": lambda: (forty(), BatchSampler(RandomSampler(range(40)), 4, False)),
}
DEPEND_ON_WORLD_SIZE = ("replicated", "mixture_free", "torch_batches")
