"""Train on the same TFRecord shards with both back ends. Usage: tfrecord_and_dali.py 'shards/train-*'"""

import sys

import lightning as L

from lit_prefetch import PrefetchDataModule
from lit_prefetch.app.model import ConvNet
from lit_prefetch.dali import DaliTFRecords
from lit_prefetch.datasets import TFRecordImages
from lit_prefetch.images import Normalize, RandomResizedCrop

if __name__ == "__main__":
    shards, crop = sys.argv[1] if len(sys.argv) > 1 else sys.exit(__doc__), RandomResizedCrop(64)
    on_threads = PrefetchDataModule(TFRecordImages(shards, crop), batch_size=32, device_transform=Normalize())
    with_dali = PrefetchDataModule(DaliTFRecords(shards, crop, batch_size=32, shuffle=True, normalize=Normalize()))
    for data in (on_threads, with_dali):
        L.Trainer(max_epochs=1).fit(ConvNet(), data)
