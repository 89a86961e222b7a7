"""Measure the waits for data, and tell the user what would shorten them."""
