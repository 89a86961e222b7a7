"""The optional C kernel, its binding, and the check against Pillow that decides whether it is used."""
