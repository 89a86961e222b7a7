"""Text files, offered as UTF-8 with line feeds so that byte offsets work."""

import codecs
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._inflating import GZIP

MAX_LINE = "64MiB"
_BLOCK = 1 << 20
_ENCODINGS_BY_BOM = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class TextFile:
    # The user's file, for messages.
    path: str
    # A local file with its text as UTF-8, and where the text starts there.
    readable: str
    start: int
    max_line: int

    def too_long(self, number: int) -> DataError:
        return _too_long(self.path, number, self.max_line)

    def decoded(self, data: bytes, number: int) -> str:
        """``data`` starts in the line with this number."""
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            raise _wrong_encoding(self.path, self.readable, number + data.count(b"\n", 0, error.start)) from None

    def line_at(self, file: IO[bytes], number: int) -> bytes:
        line = file.readline(self.max_line + 1)
        if len(line) > self.max_line:
            raise self.too_long(number)
        return line

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, stripped, with its number."""
        with open(self.readable, "rb") as file:
            number = 1
            while data := self.line_at(file, number):
                line = self.decoded(data, number).lstrip("\ufeff").strip()
                if line:
                    yield number, line
                number += 1


def _too_long(path: str, number: int, limit: int) -> DataError:
    return DataError(f"{path}, line {number}: a line is past the limit of {limit:,} bytes; raise max_line")


def _wrong_encoding(path: str, local: str, number: int, encoding: str = "utf-8") -> DataError:
    if files.read(local, 0, 2) == GZIP:
        return DataError(f"{path} is compressed with gzip, or stored with Content-Encoding: gzip; store it unpacked")
    return DataError(
        f"{path}, line {number}: not valid {encoding.upper()}; pass the file's encoding, such as "
        "encoding='cp1252', or save it as UTF-8"
    )


def _local_copy(store: Store, path: str) -> str:
    """Return a local copy of a remote file, so that reading a record costs no request."""
    if not files.is_url(path):
        return path

    def download(target: IO[bytes]) -> None:
        with store.open(path) as source:
            shutil.copyfileobj(source, target, _BLOCK)

    return store.derived(path, "copy-v1", download)


def _transcoded(path: str, local: str, encoding: str, max_line: int) -> Iterator[bytes]:
    # A byte that is not valid becomes a lone surrogate, which cannot be written. So the error has its line.
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    number = 1
    length = 0
    with open(local, encoding="utf-8-sig" if encoding == "utf-8" else encoding, errors=errors) as source:
        try:
            while text := source.read(_BLOCK):
                yield text.encode()
                number += text.count("\n")
                length = len(text) - text.rfind("\n") - 1 if "\n" in text else length + len(text)
                if length > max_line:
                    raise _too_long(path, number, max_line)
        except UnicodeEncodeError as error:
            raise _wrong_encoding(path, local, number + error.object.count("\n", 0, error.start), encoding) from None
        except UnicodeError:
            raise _wrong_encoding(path, local, number, encoding) from None


def open_text(store: Store, path: str, encoding: str | None, max_line: int) -> TextFile:
    """Most files serve as they are. Any other is converted once, into the cache folder."""
    local = _local_copy(store, path)
    head = files.read(local, 0, 1 << 16)
    # A BOM counts for more than `encoding=`, which may be meant for other files of a nested index.
    stated = (name for bom, name in _ENCODINGS_BY_BOM.items() if head.startswith(bom))
    name = codecs.lookup(next(stated, encoding or "utf-8")).name.removesuffix("-sig")
    if name == "utf-8" and b"\0" in head[:2]:  # As UTF-16 without a BOM begins.
        raise _wrong_encoding(path, local, 1)
    has_line_feeds = b"\n" in head or b"\r" not in head
    if name == "utf-8" and has_line_feeds:
        return TextFile(path, local, len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0, max_line)
    blocks = _transcoded(path, local, name, max_line)
    readable = store.derived(path, f"text-v1-{name}", lambda target: target.writelines(blocks))
    return TextFile(path, readable, 0, max_line)
