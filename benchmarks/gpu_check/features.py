"""Torch's features that a loading thread could upset."""

import gc
import os

import torch
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader

from benchmarks.gpu_check.common import NEEDS_GPU, Floats, Model, small_net
from lit_prefetch import PrefetchCallback, PrefetchDataModule, Prefetcher, paused


def private_generators(setting):
    names = ("cuda", "cuda:0", 0) if setting.gpu else ("cpu",) * 3

    def draw(_):
        values = [torch.rand(4, device=name) for name in names]
        for _ in range(2):
            torch.manual_seed(7)
            values.append(torch.rand(4, device=setting.device))
        return torch.stack(values)

    state = torch.cuda.get_rng_state if setting.gpu else torch.get_rng_state
    before, (values,) = state(), Prefetcher([torch.ones(1)], setting.device, device_transform=draw)
    assert len(values[:3].unique(dim=0)) == 3, "two names of one device gave equal numbers"
    assert torch.equal(values[3], values[4]), "reseeding did not pair two draws"
    assert torch.equal(before, state()), "the model's generator was moved"
    yield "draws", len(values)


def cuda_graph(setting):
    if not setting.gpu:
        yield NEEDS_GPU
        return
    with Prefetcher([torch.full((1 << 16,), float(n)) for n in range(99)], "cuda") as prefetcher:
        batches, graph, sums = iter(prefetcher), torch.cuda.CUDAGraph(), []
        static = next(batches).clone()
        with paused(), torch.cuda.graph(graph):
            doubled = static * 2
        for batch in batches:
            static.copy_(batch)
            graph.replay()
            sums.append(doubled.max())
    assert torch.stack(sums).tolist() == list(range(2, 198, 2))
    yield "replays", len(sums)


def _trains_as_stock(setting, net=small_net, **options):
    def fit(*callbacks):
        seed_everything(0)
        sums = []
        model = Model(net(), lambda _, batch: sums.append(batch[0].sum()))
        setting.fit(model, DataLoader(Floats(48, 32), 4, True), callbacks=list(callbacks), max_epochs=2, **options)
        return torch.stack(sums).tolist()

    ours = fit(PrefetchCallback(report=False))
    assert ours == fit()
    return "steps with stock's batches", len(ours)


def compiled(setting):
    options = {"mode": "reduce-overhead"} if setting.gpu else {"backend": "eager"}

    def net():
        torch.compiler.reset()  # Otherwise the second fit meets the CUDA graphs of the first, and fails.
        return torch.compile(small_net(), **options)

    yield _trains_as_stock(setting, net)


def nccl(setting):
    yield _trains_as_stock(setting, strategy="ddp")
    yield "backend", torch.distributed.get_backend()
    # A thread of the group that is still at work when Python exits would abort the process.
    gc.collect()
    torch.distributed.destroy_process_group()


def fsdp(setting):
    yield _trains_as_stock(setting, strategy="fsdp") if setting.gpu else NEEDS_GPU


def _collect(_):
    gc.collect()


def fork_after_fit(setting):
    gc.disable()  # So that the child finds whatever the run has left.
    setting.fit(Model(), PrefetchDataModule(Floats(48, 32), batch_size=4, num_workers=0, report=False))
    loader = DataLoader(range(8), num_workers=2, worker_init_fn=_collect, multiprocessing_context="fork")
    assert [int(value) for value in loader] == list(range(8))
    if not (child := os.fork()):
        _collect(None)
        os._exit(0)
    yield "the child's status", (status := os.waitpid(child, 0)[1])
    assert not status
