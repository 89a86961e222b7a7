"""Bytes from local files and fsspec URLs, and the cache folder."""
