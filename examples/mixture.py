"""Draw each batch from one of two index files, at 3 to 1."""

import tempfile
from pathlib import Path

import lightning as L

from lit_prefetch import PrefetchDataModule
from lit_prefetch.app.model import ConvNet
from lit_prefetch.app.shapes import shapes_folder
from lit_prefetch.datasets import IndexFile
from lit_prefetch.samplers import Mixture

if __name__ == "__main__":
    images = shapes_folder() / "train"
    with tempfile.TemporaryDirectory() as folder:
        sources = {}
        for shape in ("circle", "square"):
            index = Path(folder, f"{shape}.txt")
            index.write_text("".join(f"{shape}/{n}.jpg#;#a {shape}, drawn\n" for n in range(200)))
            sources[shape] = IndexFile(index, delimiter="#;#", path_prefix=images, image_size=32)
        data = PrefetchDataModule(sources, sampler=Mixture({"circle": 3, "square": 1}, steps_per_epoch=20))
        L.Trainer(max_epochs=1).fit(ConvNet(num_classes=8), data)
