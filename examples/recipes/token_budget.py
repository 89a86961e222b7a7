"""Put short texts in large batches and long ones in small ones, so that little is padding.

The small model stands for yours, and learns each text's next token.
"""

from functools import partial

import lightning as L
import torch
from tokenizers import Tokenizer

from lit_prefetch import PrefetchDataModule, pad_collate
from lit_prefetch.datasets import ParquetRecords
from lit_prefetch.samplers import LengthBuckets


class LanguageModel(L.LightningModule):
    def __init__(self, vocabulary):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Embedding(vocabulary, 64), torch.nn.Linear(64, vocabulary))

    def training_step(self, batch):
        logits = self.net(batch["input_ids"])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())  # It skips -100.

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch), batch_size=int((batch["labels"] >= 0).sum()), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def by_length(samples):
    return LengthBuckets([len(sample["input_ids"]) for sample in samples], max_tokens=4096)


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file("tokenizer.json").compile()  # Before tokenizers 1.0, leave out compile().
    texts = [tokenizer.encode(row["text"]).ids[:513] for row in ParquetRecords("reviews.parquet", columns=["text"])]
    samples = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in texts if len(ids) > 1]
    train, val = torch.utils.data.random_split(samples, [0.9, 0.1], torch.Generator().manual_seed(0))
    collate = partial(pad_collate, padding_value={"labels": -100})
    data = PrefetchDataModule(train, val, sampler=by_length(train), eval_batch_sampler=by_length, collate_fn=collate)
    L.Trainer(max_epochs=10).fit(LanguageModel(tokenizer.get_vocab_size()), data)
