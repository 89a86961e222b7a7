"""Loaders, and the pipeline that reads any loader ahead. Nothing here knows Lightning."""
