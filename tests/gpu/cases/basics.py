"""The stream guards, the built-in image path, a fit, the wait statistics and a CUDA graph."""

from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule, Prefetcher, paused
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import Normalize, RandomResizedCrop
from tests.gpu.common import each, photos
from tests.helpers import Numbers, Recorder, trainer


def batches_are_whole_whichever_stream_lags(slow):
    def transform(batch):
        torch.cuda._sleep(20_000_000 * (slow == "copy"))
        return batch + 1

    means = []
    for batch in Prefetcher([torch.full((1 << 20,), float(n)) for n in range(30)], "cuda", device_transform=transform):
        torch.cuda._sleep(20_000_000 * (slow == "step"))
        means.append(batch.mean())
    assert torch.stack(means).tolist() == list(range(1, 31))


def the_tuned_path_gives_the_cpus_batches():
    folder = photos()

    def on(device):
        loader = Loader(ImageFolder(folder, RandomResizedCrop(32)), 4, True, num_workers=2, seed=1)
        return torch.cat([images.cpu() for images, _ in Prefetcher(loader, device, device_transform=Normalize())])

    torch.testing.assert_close(on("cuda"), on("cpu"))


def samples_on_the_gpu_are_stacked_there():
    (batch,) = Loader(TensorDataset(torch.arange(4, device="cuda")), 4, num_workers="auto")
    assert batch[0].is_cuda and batch[0].tolist() == [0, 1, 2, 3]


def training_matches_stock_lightning():
    def fit(callbacks):
        torch.manual_seed(0)
        model = Recorder()
        trainer(accelerator="cuda", devices=1, callbacks=callbacks).fit(model, DataLoader(Numbers(40), 4, True))
        return model.seen, model.weights()

    assert fit([PrefetchCallback()]) == fit([])


def the_datamodule_measures_its_waits():
    data = PrefetchDataModule(Numbers(40), Numbers(8), batch_size=4, num_workers=0)
    trainer(accelerator="cuda", devices=1).fit(Recorder(), data)
    assert data.stats["train"].steps == 20 and 0 < data.stats["train"].wait_fraction < 1


def a_graph_is_captured_while_paused():
    with Prefetcher([torch.ones(1 << 16)] * 99, "cuda") as prefetcher:
        batches, graph = iter(prefetcher), torch.cuda.CUDAGraph()
        static = next(batches).clone()
        with paused(), torch.cuda.graph(graph):
            doubled = static * 2
        graph.replay()
        assert doubled.mean() == 2 and len(list(batches)) == 98


each(
    {
        "the copy lags": partial(batches_are_whole_whichever_stream_lags, "copy"),
        "the step lags": partial(batches_are_whole_whichever_stream_lags, "step"),
        "built-in images": the_tuned_path_gives_the_cpus_batches,
        "samples on the GPU": samples_on_the_gpu_are_stacked_there,
        "a fit": training_matches_stock_lightning,
        "waits": the_datamodule_measures_its_waits,
        "a graph": a_graph_is_captured_while_paused,
    }
)
