"""A loop without Lightning."""

import torch

from lit_prefetch import Loader, Prefetcher
from lit_prefetch.app.shapes import shapes_folder
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop, Normalize

if __name__ == "__main__":
    dataset = ImageFolder(shapes_folder() / "train", CenterCrop(16))
    batches = Prefetcher(Loader(dataset, 64, shuffle=True, num_workers="auto"), device_transform=Normalize())
    model = torch.nn.Linear(3 * 16 * 16, len(dataset.classes)).to(batches.device)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        for images, labels in batches:
            loss = torch.nn.functional.cross_entropy(model(images.flatten(1)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
