"""What goes into an ``ImageCache``, and how the decoders of Pillow, OpenCV and torchvision are answered from it."""
