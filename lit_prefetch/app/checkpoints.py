"""Open the checkpoint that ``ckpt_path`` names, as data only."""

import os
import pickle
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fsspec.core import url_to_fs

from lit_prefetch._utils import files
from lit_prefetch.app import settings
from lit_prefetch.app.settings import SavedSettings


@contextmanager
def local_copy(path: str) -> Iterator[str]:
    """Lightning unpickles anything from a web server, so it gets the very bytes that ``settings_in`` has checked."""
    if path == "hpc" or path.startswith("registry:"):  # Lightning's own names for a run's checkpoints.
        yield path
        return
    if not files.is_url(path):
        local = files.absolute(path)
        if not os.path.exists(local):
            raise FileNotFoundError(f"ckpt_path={path} does not exist")
        yield local
        return
    store, name = url_to_fs(path)
    if not path.startswith("http") and store.isdir(name):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, "downloaded.ckpt")
        try:
            with store.open(name, "rb") as source, open(copy, "wb") as target:
                shutil.copyfileobj(source, target)
        except FileNotFoundError:
            raise FileNotFoundError(f"ckpt_path={path} cannot be downloaded") from None
        yield copy


def load(file: str, name: str) -> dict[str, Any]:
    """Raise unless the whole checkpoint is tensors and plain values. ``name`` is for messages."""
    if not os.path.isfile(file):  # One of Lightning's names, or the folder of a sharded strategy.
        return {}
    if not zipfile.is_zipfile(file):
        raise ValueError(f"{name} is not a checkpoint, or is cut short")
    try:
        checkpoint = torch.load(file, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        detail = f" (it names {named[1]})" if named else ""
        raise ValueError(
            f"{name} holds more than data{detail}, and opening it could run code. "
            "If that is your own class, pass it to torch.serialization.add_safe_globals in your model's module."
        ) from None
    except RuntimeError as error:
        raise ValueError(f"{name} is not a checkpoint, or is damaged: {error}") from None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError(f"{name} is not a Lightning checkpoint: it has no state_dict")
    return checkpoint


def settings_in(file: str, name: str, *, to_resume: bool) -> SavedSettings:
    checkpoint = load(file, name)
    if checkpoint and to_resume and "lr_schedulers" not in checkpoint:  # Lightning needs this key under every strategy.
        raise ValueError(f"{name} holds only weights (save_weights_only=True), so a fit cannot resume from it")
    return settings.read(checkpoint, name)
