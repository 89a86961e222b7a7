"""Tar shards: their index, and their samples."""
