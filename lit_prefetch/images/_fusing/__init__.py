"""Wrappers around Pillow's and torchvision's functions, which do their work in the kernel while a batch loads."""
