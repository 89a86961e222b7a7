"""The Hydra configs, installed as ``lit_prefetch.conf``."""
