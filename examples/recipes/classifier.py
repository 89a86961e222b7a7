"""The model that most recipes share. It needs `pip install timm`."""

import lightning as L
import timm
import torch


class Classifier(L.LightningModule):
    def __init__(self, num_classes):
        super().__init__()
        self.net = timm.create_model("resnet18", pretrained=True, num_classes=num_classes)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)
