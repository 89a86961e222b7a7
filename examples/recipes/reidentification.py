"""Make batches of eight people with four images each, as a triplet loss needs.

`people` holds a folder for each person.
"""

import lightning as L
from classifier import Classifier

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import Normalize, Resize
from lit_prefetch.samplers import Identity

if __name__ == "__main__":
    train = ImageFolder("people", Resize((256, 128)), cache="4GB")
    sampler = Identity(samples_per_identity=4)
    data = PrefetchDataModule(train, batch_size=32, sampler=sampler, device_transform=Normalize())
    L.Trainer(max_epochs=10).fit(Classifier(len(train.classes)), data)
