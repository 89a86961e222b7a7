"""Samples that cost next to nothing: rows in memory, and windows of token files."""

import time

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader, Dataset, StackDataset, TensorDataset, random_split

from benchmarks.fit import timed_fit
from lit_prefetch import Loader, PrefetchDataModule
from lit_prefetch.datasets import ParquetRecords, TokenFiles
from lit_prefetch.samplers import LengthBuckets

ROWS = 400_000
FEATURES = 32
BATCH = 2048
EPOCHS = 3

TOKENS = 64_000_000
WINDOW = 1024
WINDOWS_IN_BATCH = 32


class Linear(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(FEATURES, 2)

    def training_step(self, batch):
        x, y = batch.values() if isinstance(batch, dict) else batch
        return torch.nn.functional.cross_entropy(self.layer(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class ScaledRows(Rows):
    def __getitem__(self, index):
        return torch.from_numpy(self.x[index]) / 255, int(self.y[index])


class NoisyRows(Rows):
    def __getitem__(self, index):
        return self.x[index] + torch.randn(FEATURES), self.y[index]


def _hugging_face(x, y, _):
    import datasets

    datasets.disable_progress_bars()
    # `map` leaves chunks of 1,000 rows, as in most real datasets.
    table = datasets.Dataset.from_dict({"x": x.numpy(), "y": y.numpy()}).map(lambda rows: rows, batched=True)
    return table.with_format("torch")


def _parquet(x, y, work):
    import pyarrow as pa
    from pyarrow import parquet

    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.numpy().ravel(), FEATURES), "y": y.numpy()})
    parquet.write_table(table, work / "rows.parquet", row_group_size=50_000)
    return ParquetRecords(work / "rows.parquet")


DATASETS = {
    "tensor_rows": lambda x, y, _: Rows(x, y),
    "array_rows": lambda x, y, _: Rows(x.numpy(), y.numpy()),
    "scaled_rows": lambda x, y, _: ScaledRows(x.numpy(), y.numpy()),
    "noisy_rows": lambda x, y, _: NoisyRows(x, y),
    "small_batches": lambda x, y, _: Rows(x[:100_000], y[:100_000]),
    "split": lambda x, y, _: random_split(TensorDataset(x, y), [0.9, 0.1])[0],
    "stacked": lambda x, y, _: StackDataset(x=x, y=y),
    "hugging_face": _hugging_face,
    "parquet_rows": _parquet,
}


def fit(name, work, ours):
    torch.manual_seed(0)
    dataset = DATASETS[name](torch.rand(ROWS, FEATURES), torch.randint(2, (ROWS,)), work)
    batch_size = 64 if name == "small_batches" else BATCH
    if ours:
        data = PrefetchDataModule(dataset, batch_size=batch_size, report=False)
    else:
        data = DataLoader(dataset, batch_size, shuffle=True)
    return timed_fit(Linear(), data, epochs=EPOCHS)


def measure(_):
    lengths = np.random.default_rng(0).lognormal(4, 0.7, 10_000_000).clip(1, 512).astype(int)
    began = time.perf_counter()
    next(iter(Loader(range(len(lengths)), sampler=LengthBuckets(lengths, max_tokens=2048))))
    return {"Seconds for LengthBuckets to plan ten million samples": time.perf_counter() - began}


def _token_file(work):
    path = work / "tokens.bin"
    if not path.exists():
        np.random.default_rng(0).integers(50_000, size=TOKENS, dtype=np.uint16).tofile(path)
    return path


class MappedWindows(Dataset):
    def __init__(self, path):
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self):
        return len(self.tokens) // WINDOW

    def __getitem__(self, index):
        return torch.from_numpy(self.tokens[index * WINDOW : (index + 1) * WINDOW].astype(np.int64))


class Counted:
    """``loaders.measure`` counts the first field of each batch."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return ((batch.long(),) for batch in self.loader)


def ours_tokens(work):
    return Counted(
        Loader(TokenFiles(_token_file(work), WINDOW, dtype="uint16"), WINDOWS_IN_BATCH, True, num_workers="auto")
    )


def memmap_tokens(work, workers=0):
    dataset = MappedWindows(_token_file(work))
    return Counted(DataLoader(dataset, WINDOWS_IN_BATCH, True, num_workers=workers, persistent_workers=bool(workers)))


def litdata_tokens(work, workers=0):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming.cache import Cache

    folder = work / "litdata_tokens"
    if not folder.exists():
        folder.mkdir()
        cache = Cache(str(folder), chunk_bytes="32MB", item_loader=TokensLoader())
        for number, text in enumerate(np.fromfile(_token_file(work), np.uint16).reshape(1000, -1)):
            cache[number] = torch.from_numpy(text.astype(np.int32))
        cache.done()
        cache.merge()
    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(WINDOW), shuffle=True)
    return Counted(StreamingDataLoader(dataset, batch_size=WINDOWS_IN_BATCH, num_workers=workers))
