"""``TokenFiles``: fixed windows of flat token files, read by memory map."""

import struct
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from lit_prefetch._storage.retrying import file_changed
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import DataError, check_int, warn
from lit_prefetch._utils.file_versions import FileVersion, local_version
from lit_prefetch._utils.files import is_url, read
from lit_prefetch._utils.keys import Indices, digest
from lit_prefetch._utils.shares import Parts
from lit_prefetch.datasets._base import BuiltIn
from lit_prefetch.datasets._patterns import Files, Format, shard_paths
from lit_prefetch.datasets._shards import MAX_SHARDS

_TOKENS = Format("token", (".bin", ".npy"))
# llm.c writes 256 numbers before the tokens. The first says their type, the third their count, and the rest are 0.
_LLM_C_HEADER = struct.Struct("<3i1012s")
_LLM_C_TYPES: dict[int, np.dtype[Any]] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
# Megatron's and fairseq's index begins with a mark, a version, and a code for the type of the tokens in its `.bin`.
_INDEX_HEADER = struct.Struct("<9sQB")
_INDEX_MARK = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
# Each map holds an open file.
_MAX_MAPS = 256


class _TokenFile(NamedTuple):
    path: str
    version: FileVersion
    dtype: np.dtype[Any]
    # The byte at which the tokens begin, and their number.
    offset: int
    tokens: int


def _integer_type(dtype: DTypeLike | torch.dtype) -> np.dtype[Any]:
    try:
        parsed = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        parsed = None
    if parsed is None or parsed.kind not in "iu":
        raise ValueError(f"dtype must be a type of whole numbers, such as 'uint16' or 'uint32', not {dtype!r}")
    return parsed


def _inspect_npy(path: str, version: FileVersion) -> _TokenFile:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise DataError(f"{path} is cut short, or holds no plain numbers ({error}); write it again") from error
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise DataError(
            f"{path} holds {array.dtype} of shape {array.shape}, and tokens must be one flat array of whole numbers"
        )
    return _TokenFile(path, version, array.dtype, array.offset, len(array))


def _type_in_index(path: str) -> np.dtype[Any] | None:
    index = Path(path).with_suffix(".idx")
    head = read(str(index), 0, _INDEX_HEADER.size) if index.is_file() else b""
    if len(head) < _INDEX_HEADER.size or not head.startswith(_INDEX_MARK):
        return None
    _, _, code = _INDEX_HEADER.unpack(head)
    if code not in _INDEX_TYPES:
        raise DataError(f"{index} says that {path} holds no whole numbers, and so no tokens")
    return np.dtype(_INDEX_TYPES[code])


def _inspect(store: Store, path: str, given: np.dtype[Any] | None) -> _TokenFile:
    """The file's first bytes say whether it has a header. Its name does not: some tools call bare tokens ``.npy``."""
    if is_url(path):
        raise DataError(f"{path} is not local, and token files are read by memory map; copy it to a disk")
    version = store.version(path)
    with open(path, "rb") as file:
        head = file.read(_LLM_C_HEADER.size)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _inspect_npy(path, version)
    if head.startswith(b"PK\x03\x04") and zipfile.is_zipfile(path):
        raise DataError(f"{path} is an archive, as from torch.save or numpy.savez; write the tokens with numpy.save")
    if len(head) == _LLM_C_HEADER.size:
        magic, _, tokens, unused = _LLM_C_HEADER.unpack(head)
        stated = _LLM_C_TYPES.get(magic)
        if stated is not None and not any(unused):
            if version.size != len(head) + tokens * stated.itemsize:
                raise DataError(f"{path} has {version.size:,} bytes, but states {tokens:,} tokens; copy it again")
            return _TokenFile(path, version, stated, len(head), tokens)
    dtype = _type_in_index(path)
    if dtype is None:
        dtype = given
    if dtype is None:
        raise DataError(
            f"{path} does not state the type of its tokens; pass the dtype that it was written with, "
            "such as dtype='uint16' or dtype='uint32'"
        )
    tokens, rest = divmod(version.size, dtype.itemsize)
    if rest:
        raise DataError(
            f"{path} has {version.size:,} bytes, which is no whole number of {dtype} tokens; "
            "pass the dtype that it was written with, or copy it again if it is cut short"
        )
    return _TokenFile(path, version, dtype, 0, tokens)


@lru_cache(maxsize=_MAX_MAPS)
def _mapped(file: _TokenFile, length: int) -> NDArray[Any]:
    """Return the file's windows, one in each row."""
    return np.asarray(np.memmap(file.path, file.dtype, "r", file.offset, (file.tokens // length, length)))


class TokenWindows:
    """It holds no map, so it pickles small."""

    def __init__(self, files: Files, length: int, dtype: DTypeLike | None) -> None:
        bare_type = None if dtype is None else _integer_type(dtype)
        store = Store()
        self.paths = shard_paths(store, files, _TOKENS, MAX_SHARDS)
        self._files = [_inspect(store, path, bare_type) for path in self.paths]
        self._length = length
        self.per_file = np.array([file.tokens // length for file in self._files], np.int64)
        self._parts = Parts(self.per_file)

    def __len__(self) -> int:
        return self._parts.total

    def window(self, index: int) -> torch.Tensor:
        ((number, row),) = self._parts.locate([index])
        return torch.from_numpy(self._windows_of(number)[row].astype(np.int64))

    def gather(self, indices: Indices) -> torch.Tensor:
        batch = np.empty((len(indices), self._length), np.int64)
        for share in self._parts.shares(indices):
            batch[share.rows] = self._windows_of(share.part)[share.indices]
        return torch.from_numpy(batch)

    def where(self, index: int) -> str:
        ((number, row),) = self._parts.locate([index])
        return f"{self.paths[number]}, from token {row * self._length}"

    def fingerprint(self) -> str:
        sizes = [(self._length, file.tokens, file.dtype.itemsize) for file in self._files]
        return digest(np.array(sizes, np.int64))

    def _windows_of(self, number: int) -> NDArray[Any]:
        file = self._files[number]
        # Reading the map of a file that has shrunk would end the process with a bus error.
        if file.version.differs_from(local_version(file.path)):
            raise file_changed(file.path)
        return _mapped(file, self._length)


class TokenFiles(BuiltIn):
    """Each item is ``length`` consecutive tokens, as an int64 tensor.

    Windows follow one another without overlap, and none spans two files. The rest of each file is left out.

    A file that is written to or touched after the dataset was built is an error.

    Args:
        files: A local path, a folder, a glob, a brace pattern, a list of these, or a ``.txt`` file that names them.
        length: The tokens in a window. For inputs and their shifted targets, take one more than the model's context.
        dtype: The type of a token in a file that does not state it. A ``.npy`` file, one of llm.c, and Megatron's
            ``.bin`` with its ``.idx`` do.
    """

    thread_safe = True
    known_code = True

    def __init__(self, files: Files, length: int, *, dtype: DTypeLike | None = None) -> None:
        windows = TokenWindows(files, check_int("length", length), dtype)
        self.__windows = windows
        self.files = windows.paths
        self.records_per_file = windows.per_file
        if not len(windows):
            warn(f"there is no sample, as no token file has {length} tokens; lower length")

    def __len__(self) -> int:
        return len(self.__windows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.__windows.window(index)

    def sample_path(self, index: int) -> str:
        return self.__windows.where(index)

    def _hash_of_samples(self) -> str:
        return self.__windows.fingerprint()

    def _token_windows(self) -> TokenWindows:
        return self.__windows
