"""Read a torchvision or timm pipeline, and run the steps that we know in the kernel."""
