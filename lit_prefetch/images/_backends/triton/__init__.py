"""Decode baseline JPEG and resize it on a GPU, with Pillow's bytes. ``jpeg_header`` and ``inputs`` need no Triton."""
