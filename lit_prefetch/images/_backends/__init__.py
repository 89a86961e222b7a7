"""What runs plans: Pillow, which is the reference, the C kernel, and Triton. All three give the same bytes."""
