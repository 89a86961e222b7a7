"""Read WebDataset shards with `jpg` and `cls` members from S3.

It needs `pip install s3fs`, which finds your AWS credentials as usual.
For Hugging Face's Parquet files, use `ParquetImages` in the same way.
"""

import lightning as L
from classifier import Classifier

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import TarImages
from lit_prefetch.images import Normalize, RandomResizedCrop

if __name__ == "__main__":
    train = TarImages("s3://my-bucket/train-*.tar", RandomResizedCrop(224), disk_cache="200GB")
    data = PrefetchDataModule(train, batch_size=64, device_transform=Normalize())
    L.Trainer(max_epochs=10).fit(Classifier(1000), data)
