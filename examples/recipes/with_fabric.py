"""Stop this script and start it again: it goes on from its last checkpoint, with the same batches and draws."""

from pathlib import Path

import lightning as L
import torch
from classifier import Classifier
from timm.data import create_transform
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from lit_prefetch import Prefetcher

STEPS = 1000
SAVE_EVERY = 100

if __name__ == "__main__":
    fabric = L.Fabric()
    fabric.launch()
    train = ImageFolder("photos/train", create_transform(224, is_training=True))
    loader = Prefetcher(DataLoader(train, 64, shuffle=True, num_workers=2), fabric=fabric, resume=True)
    net = Classifier(len(train.classes)).net
    net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), 1e-4))

    state = {"net": net, "optimizer": optimizer, "loader": loader, "step": 0}
    if Path("last.ckpt").exists():
        fabric.load("last.ckpt", state)
    while state["step"] < STEPS:
        for images, labels in loader:
            optimizer.zero_grad()
            fabric.backward(torch.nn.functional.cross_entropy(net(images), labels))
            optimizer.step()
            state["step"] += 1
            if state["step"] % SAVE_EVERY == 0:
                fabric.save("last.ckpt", state)
            if state["step"] == STEPS:
                break
