"""Text files as people save them, offered as UTF-8 with line feeds so that byte offsets work."""

import codecs
import io
import shutil
from typing import IO

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import disk_cache, files
from lit_prefetch._storage.store import Store

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def wrong_encoding(path: str, line: int, encoding: str) -> DataError:
    return DataError(
        f"{path}, line {line}: not valid {encoding.upper()}; pass the file's encoding, such as "
        "encoding='cp1252', or save it as UTF-8"
    )


def _encoding_of(head: bytes, given: str | None) -> str:
    for bom, name in _BOMS.items():
        if head.startswith(bom):
            return name
    if given is not None:
        return codecs.lookup(given).name.removesuffix("-sig")
    even = head[::2].count(0)
    odd = head[1::2].count(0)
    if max(even, odd) > len(head) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _local_copy(store: Store, path: str) -> str:
    """Return a local copy of a remote file, so that reading a record costs no request."""
    if not files.is_url(path):
        return path

    def download(target: IO[bytes]) -> None:
        with store.open(path) as source:
            shutil.copyfileobj(source, target)

    return disk_cache.derived(path, store.stamp(path), "copy-v1", download)


def as_utf8(store: Store, path: str, encoding: str | None = None) -> tuple[str, int]:
    """A local file with the text of ``path``, and where the text starts. Most files serve as they are."""
    local = _local_copy(store, path)
    head = files.read(local, 0, 1 << 16)
    name = _encoding_of(head, encoding)
    if name == "utf-8" and (b"\n" in head or b"\r" not in head):
        return local, len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0

    def transcode(target: IO[bytes]) -> None:
        with io.TextIOWrapper(open(local, "rb"), "utf-8-sig" if name == "utf-8" else name) as source:
            try:
                shutil.copyfileobj(source, codecs.getwriter("utf-8")(target))
            except UnicodeError:
                text = files.read(local).decode(name, "replace")
                raise wrong_encoding(path, text.count("\n", 0, text.find("\ufffd")) + 1, name) from None

    return disk_cache.derived(path, store.stamp(path), f"text-v1-{name}", transcode), 0


def read_text(store: Store, path: str, encoding: str | None = None) -> str:
    readable, start = as_utf8(store, path, encoding)
    data = files.read(readable, start)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise wrong_encoding(path, data.count(b"\n", 0, error.start) + 1, "utf-8") from None


def listed_names(store: Store, path: str, encoding: str | None = None) -> list[tuple[str, str]]:
    """The names in a file with one a line, each with its place for messages."""
    lines = (line.strip() for line in read_text(store, path, encoding).split("\n"))
    return [(name, f"{path}, line {number}") for number, name in enumerate(lines, 1) if name]
