"""Parquet files, and their row groups in the cache folder."""
