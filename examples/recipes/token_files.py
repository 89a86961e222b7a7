"""Pre-train on the flat files of uint16 tokens in `tokens`.

A window has one token more than the context, for the last target.
"""

import lightning as L
import torch

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import TokenFiles

CONTEXT = 256
VOCABULARY = 50_257


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 64), torch.nn.Linear(64, VOCABULARY))

    def training_step(self, tokens):
        return torch.nn.functional.cross_entropy(self.net(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def validation_step(self, tokens, batch_idx):
        self.log("val_loss", self.training_step(tokens), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    train = TokenFiles("tokens/train-*.bin", CONTEXT + 1, dtype="uint16")
    val = TokenFiles("tokens/val-*.bin", CONTEXT + 1, dtype="uint16")
    L.Trainer(max_epochs=10).fit(LanguageModel(), PrefetchDataModule(train, val, batch_size=8))
