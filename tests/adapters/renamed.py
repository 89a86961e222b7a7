"""Train with a library in which one private name has changed, and print what the steps saw.

Usage: renamed.py PACKAGE NAME. The name is replaced in the package's source as it is imported.
"""

import re
import sys
from importlib.machinery import SourceFileLoader

PACKAGE, NAME = sys.argv[1:]
NEW_NAME = f"{NAME}_renamed"
stock_get_code = SourceFileLoader.get_code


def get_code(loader, module):
    source = loader.get_data(loader.path).decode() if module.partition(".")[0] == PACKAGE else ""
    if NAME not in source:
        return stock_get_code(loader, module)
    extension = sys.modules.get("torch._C")
    if hasattr(extension, NAME):
        setattr(extension, NEW_NAME, getattr(extension, NAME))
    return loader.source_to_code(re.sub(rf"\b{NAME}\b", NEW_NAME, source), loader.path)


def main():
    import json
    import logging
    from pathlib import Path

    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule, read_image, samplers
    from lit_prefetch.datasets import ImageFolder
    from lit_prefetch.images import CenterCrop, RandomResizedCrop
    from tests.helpers import Drawing, Recorder, plain, seed_all, trainer, write_folder

    logging.basicConfig()
    folder = write_folder(Path("photos"), each=4)

    def fit(data, callbacks=(), checkpoint=None, **options):
        seed_all(0)
        model, run = Recorder(), trainer(callbacks=list(callbacks), **options)
        run.fit(model, data, ckpt_path=checkpoint)
        run.save_checkpoint("last.ckpt")
        return model.seen["train"]

    def means(batch):
        return batch[0].float().mean((2, 3))

    def photos(workers):
        steps = transforms.Compose([transforms.RandomResizedCrop(64), transforms.ToTensor()])
        return DataLoader(datasets.ImageFolder(folder, steps), 4, num_workers=workers, persistent_workers=workers > 0)

    def numbers(**options):
        loader = DataLoader(Drawing(10), 2, shuffle=True, num_workers=2)
        return fit(loader, [PrefetchCallback(resume=True, report=False)], **options)

    train, val = ImageFolder(folder, RandomResizedCrop(8)), ImageFolder(folder, CenterCrop(8))
    data = PrefetchDataModule(train, val, predict=val, batch_size=4, seed=0, device_transform=means)
    found = {
        "image": read_image(folder / "cat/0.jpg").sum().item(),
        "loader": plain(list(Loader(Drawing(10), 2, sampler=samplers.Shuffle(), num_workers=2, seed=0))),
        "callback": [fit(photos(n), [PrefetchCallback(device_transform=means, cache="9MB")]) for n in (0, 2)],
        "datamodule": fit(data),
        "predictions": plain(trainer().predict(Recorder(), data)),
        "resumed": numbers(max_steps=3) + numbers(checkpoint="last.ckpt"),
    }
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    import multiprocessing

    multiprocessing.set_start_method("fork")
    SourceFileLoader.get_code = get_code
    main()
