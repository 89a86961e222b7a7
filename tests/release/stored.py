"""Source files, with the indexes and caches that a release made of them.

`python -m tests.release.stored FILE.zip` writes them. Each zip file here was written with the package of
the commit that names it.
"""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import fsspec
import pyarrow
import pyarrow.parquet

from lit_prefetch import datasets
from tests.helpers import encode, picture, plain

# Enough for the scan of the index to be cached.
LINES = 700


class Sources(fsspec.AbstractFileSystem):
    """The folder `sources` as a remote store. The cache's keys for its files are the same on any machine."""

    protocol = "released"

    def info(self, path, **_):
        data = Path("sources", path).read_bytes()
        return {"name": path, "type": "file", "size": len(data), "ETag": str(zlib.crc32(data))}

    def cat_file(self, path, start=None, end=None, **_):
        return Path("sources", path).read_bytes()[start:end]


fsspec.register_implementation("released", Sources, clobber=True)


def write_sources():
    os.mkdir("sources")
    images = [encode(picture(3, 4, seed), "PNG") for seed in range(3)]
    with tarfile.open("sources/plain.tar", "w") as archive:
        for number, image in enumerate(images):
            for ending, data in (("png", image), ("cls", str(number).encode())):
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    shutil.copy("sources/plain.tar", "sources/indexed.tar")
    datasets.TarImages("sources/indexed.tar").write_indexes()
    table = pyarrow.table({"image": images, "label": [2, 0, 1], "caption": ["a", "é", None]})
    pyarrow.parquet.write_table(table, "sources/rows.parquet", row_group_size=2)
    lines = (f"{number % 7}.jpg,{'a long caption ' * 100}{number}\n" for number in range(LINES))
    Path("sources/index.txt").write_text("".join(lines))
    shutil.rmtree(os.environ["LIT_PREFETCH_CACHE"])


def samples():
    """Reading them uses every format of 237de29."""
    opened = {
        "tar": datasets.TarImages("released://plain.tar", disk_cache="1MB"),
        "indexed tar": datasets.TarImages("released://indexed.tar"),
        "parquet images": datasets.ParquetImages("released://rows.parquet"),
        "parquet rows": datasets.ParquetRecords("released://rows.parquet", columns=["label", "caption"]),
        "index": datasets.IndexFile("released://index.txt"),
    }
    return {name: [len(data), plain([data[0], data[1], data[len(data) - 1]])] for name, data in opened.items()}


def cached_files():
    """Each file of the cache, with a mark that changes if the file is written again."""
    root = Path(os.environ["LIT_PREFETCH_CACHE"])
    bookkeeping = ("lock", ".check", ".start", "last-cleanup")
    files = (path for path in root.rglob("*") if path.is_file() and not path.name.endswith(bookkeeping))
    return {path.relative_to(root).as_posix(): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    os.chdir(tempfile.mkdtemp())
    os.environ["LIT_PREFETCH_CACHE"] = os.path.abspath("cache")
    write_sources()
    Path("samples.json").write_text(json.dumps(samples()))
    shutil.make_archive(str(target.with_suffix("")), "zip")
