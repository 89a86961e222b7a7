"""NVIDIA DALI as a back end. It reads ahead and places batches by itself, so it gets no thread of ours."""

from lit_prefetch.dali.adapter import DaliIterator
from lit_prefetch.dali.tfrecords import DaliTFRecords

__all__ = ["DaliIterator", "DaliTFRecords"]
