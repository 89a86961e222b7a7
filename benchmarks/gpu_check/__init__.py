"""What only a GPU can settle. It needs torch, torchvision, Lightning and this package."""
