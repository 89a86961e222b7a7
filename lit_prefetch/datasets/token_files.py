"""``TokenFiles``: fixed windows of flat token files, read by memory map."""

import torch
from numpy.typing import DTypeLike

from lit_prefetch._utils.errors import check_int, warn
from lit_prefetch.datasets._base import BuiltIn
from lit_prefetch.datasets._patterns import Files
from lit_prefetch.datasets._token_windows import TokenWindows


class TokenFiles(BuiltIn):
    """Each item is ``length`` consecutive tokens, as an int64 tensor.

    Windows follow one another without overlap, and none spans two files. The rest of each file is left out.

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
