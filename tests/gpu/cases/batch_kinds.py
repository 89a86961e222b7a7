"""Batches of the usual libraries reach a busy GPU as in stock Lightning, under the callback and the DataModule."""

import collections
import dataclasses

import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data
from torchvision import tv_tensors
from transformers import BatchEncoding

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from lit_prefetch.samplers import Sequential
from tests.gpu.common import DEVICE, Watcher, busy, each, trainer

Pair = collections.namedtuple("Pair", "x name")
Record = dataclasses.make_dataclass("Record", ["x", "name"])
rows = list(torch.arange(32 * 48.0).view(32, 3, 4, 4))


def boxes(x, count):
    return {
        "boxes": tv_tensors.BoundingBoxes(x[0, :count], format="XYWH", canvas_size=(4, 5)),
        "mask": tv_tensors.Mask(x[1] > 99),
    }


KINDS = {
    "BatchEncoding": (lambda s: BatchEncoding({"input_ids": torch.stack(s).long()}), lambda b: [b.input_ids]),
    "PyG": (
        lambda s: Batch.from_data_list([Data(x=x[0], edge_index=torch.eye(2).long()) for x in s]),
        lambda b: [b.x, b.edge_index, b.batch],
    ),
    "PackedSequence": (lambda s: (pack_sequence(s), torch.stack(s)), lambda b: [b[0].data, b[0].batch_sizes, b[1]]),
    "namedtuple": (lambda s: Pair(torch.stack(s), "a"), lambda b: [b.x]),
    "dataclass": (lambda s: Record(torch.stack(s), "a"), lambda b: [b.x]),
    "detection": (
        lambda s: tuple(zip(*[(tv_tensors.Image(x), boxes(x, n)) for n, x in enumerate(s)], strict=False)),
        lambda b: [*b[0], *(v for d in b[1] for v in d.values())],
    ),
    "sparse": (lambda s: [s[0][0].to_sparse(), s[1][0].to_sparse_csr()], list),
    "strides": (
        lambda s: [
            (x := torch.stack(s))[:, :, 1:],
            x.permute(0, 2, 3, 1),
            x[:1].expand(4, -1, -1, -1),
            x.sum(),
            x.contiguous(memory_format=torch.channels_last),
        ],
        list,
    ),
    "on the GPU": (lambda s: [torch.stack(s).to(DEVICE) * 2, s[0]], list),
}


def same(collate, parts):
    def look(batch):
        busy(2)
        return [
            (type(x), x.device, x.layout == torch.strided and x.stride(), vars(x).copy(), x.to_dense().clone())
            for x in parts(batch)
        ]

    def fit(data, *callbacks):
        trainer(*callbacks).fit(model := Watcher(look), data)
        return [(*part[:4], part[4].tolist()) for batch in model.seen for part in batch]

    stock = fit(DataLoader(rows, 4, collate_fn=collate))
    module = PrefetchDataModule(
        rows, batch_size=4, collate_fn=collate, sampler=Sequential(), num_workers=0, report=False
    )
    for ours in (fit(DataLoader(rows, 4, collate_fn=collate), PrefetchCallback(report=False)), fit(module)):
        if ours != stock:
            return next(f"{a[:4]} became {b[:4]}" for a, b in zip(stock, ours, strict=True) if a != b)


each({name: lambda kind=kind: same(*kind) for name, kind in KINDS.items()})
