"""Stop a fit, resume it, and compare its weights with an unbroken run's."""

import contextlib

import lightning as L
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from tests.gpu.common import trainer


class Net(L.LightningModule):
    def __init__(self, net, stop=None):
        super().__init__()
        self.net, self.stop = net, stop

    def on_train_batch_start(self, *_):
        if self.global_step == self.stop:
            raise InterruptedError

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(net, setup, seed=0, stop=None, resume=False, **options):
    L.seed_everything(seed, workers=True, verbose=False)
    callbacks, data = setup()
    model = Net(net(), stop)
    run = trainer(
        *callbacks,
        OnExceptionCheckpoint(".", "stopped"),
        max_epochs=3,
        deterministic=True,
        enable_checkpointing=True,
        **options,
    )
    with contextlib.suppress(InterruptedError):
        run.fit(model, *data, ckpt_path="stopped.ckpt" if resume else None)
    return torch.cat([value.flatten().double() for value in model.state_dict().values()])


def resumes(net, setup, **options):
    unbroken = fit(net, setup, **options)
    assert torch.equal(unbroken, fit(net, setup, **options)), "two unbroken runs differ"
    fit(net, setup, stop=11, **options)
    gap = (fit(net, setup, seed=1, resume=True, **options) - unbroken).abs().max().item()
    return gap and f"the weights differ by up to {gap:.2g}"
