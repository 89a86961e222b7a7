"""Runs that stop in mid-epoch, and go on from what a release saved.

`python -m tests.release.checkpoints FOLDER` writes the files. Each folder here was written with the package of the
commit that names it.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule, Prefetcher
from tests.app.jobs import QUIET, write_colours
from tests.helpers import Drawing, Numbers, Recorder, plain, run, seed_all, trainer

STOP = 7
JOB = ["data=image_folder", "data.root=colours", *QUIET]


def loader(workers):
    return DataLoader(Drawing(10), 2, shuffle=True, num_workers=workers)


SETUPS = {
    "callback": lambda: (loader(0), [PrefetchCallback(resume=True)]),
    "workers": lambda: (loader(2), [PrefetchCallback(resume=True)]),
    "datamodule": lambda: (PrefetchDataModule(Numbers(10, noisy=True), batch_size=2, seed=3), []),
}


def fit(name, seed=0, ckpt_path=None, **options):
    seed_all(seed)
    data, callbacks = SETUPS[name]()
    model, fitting = Recorder(dropout=0.5), trainer(callbacks=callbacks, max_epochs=3, **options)
    fitting.fit(model, data, ckpt_path=ckpt_path)
    return model, fitting


def prefetcher(seed=0):
    seed_all(seed)
    return Prefetcher(loader(0), "cpu", resume=True)


def write(folder):
    for name in SETUPS:
        _, fitting = fit(name, max_steps=STOP)
        fitting.save_checkpoint(folder / f"{name}.ckpt")
    with prefetcher() as stopped:
        batches = iter(stopped)
        next(batches), next(batches)
        torch.save({"state": stopped.state_dict(), "rest": plain(list(batches))}, folder / "prefetcher.pt")
    write_colours("colours")
    run("-m", "lit_prefetch", *JOB, "data.image_size=16", "data.batch_size=9", "model.width=4", "trainer.max_epochs=5")
    shutil.copy(next(Path("outputs").rglob("epoch=4*.ckpt")), folder / "command.ckpt")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir()
    os.chdir(tempfile.mkdtemp())
    write(target)
