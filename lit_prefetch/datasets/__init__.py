"""Map-style datasets over image folders, tables, index files, token files, and tar, Parquet and TFRecord shards."""

from lit_prefetch.datasets.image_folder import ImageFolder
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.datasets.image_table import ImageTable
from lit_prefetch.datasets.index_file import IndexFile
from lit_prefetch.datasets.parquet import ParquetImages, ParquetRecords
from lit_prefetch.datasets.records import Records
from lit_prefetch.datasets.tars import TarImages, TarRecords
from lit_prefetch.datasets.tfrecords import TFRecordImages, TFRecords
from lit_prefetch.datasets.token_files import TokenFiles

__all__ = [
    "ImageFolder",
    "ImageRecords",
    "ImageTable",
    "IndexFile",
    "ParquetImages",
    "ParquetRecords",
    "Records",
    "TFRecordImages",
    "TFRecords",
    "TarImages",
    "TarRecords",
    "TokenFiles",
]
