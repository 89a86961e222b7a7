"""Read a user's loader as stock code would, and resume it."""
