"""Tokenize in `collate_fn`, so that the workers do it and each batch is padded to its own longest text."""

import lightning as L
import torch
from tokenizers import Tokenizer

from lit_prefetch import PrefetchDataModule, pad_collate
from lit_prefetch.datasets import ParquetRecords

tokenizer = Tokenizer.from_file("tokenizer.json").compile()  # Before tokenizers 1.0, leave out compile().


def collate(rows):
    return pad_collate([(tokenizer.encode(row["text"]).ids, int(row["label"])) for row in rows])


class BagOfWords(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.EmbeddingBag(tokenizer.get_vocab_size(), 2, padding_idx=0)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    train = ParquetRecords("reviews.parquet", columns=["text", "label"])
    L.Trainer(max_epochs=10).fit(BagOfWords(), PrefetchDataModule(train, batch_size=256, collate_fn=collate))
