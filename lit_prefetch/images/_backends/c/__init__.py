"""The optional C kernel and its binding."""
