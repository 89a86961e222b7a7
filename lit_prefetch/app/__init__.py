"""The `lit-prefetch` command, with its demo model and data."""
