"""Map-style datasets over image folders, index files and TFRecord shards."""

from lit_prefetch.datasets.image_folder import ImageFolder
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.datasets.index_file import IndexFile
from lit_prefetch.datasets.records import Records
from lit_prefetch.datasets.tfrecords import TFRecordImages, TFRecords

__all__ = ["ImageFolder", "ImageRecords", "IndexFile", "Records", "TFRecordImages", "TFRecords"]
