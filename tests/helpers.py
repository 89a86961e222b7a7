"""Data, modules and checks that many tests share."""

import contextlib
import io
import multiprocessing
import os
import random
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import google_crc32c
import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from lit_prefetch import sample_rng
from lit_prefetch._prefetch import producer

ROOT = Path(__file__).parent.parent
# With these options pip builds with the locked setuptools, and downloads nothing.
OFFLINE = ["--no-deps", "--no-build-isolation", "--check-build-dependencies"]


class Numbers(Dataset):
    """Sample i is i. With `noisy` it also has a torch draw and a sample_rng draw."""

    def __init__(self, size, noisy=False, bad=(), first=0):
        self.size, self.noisy, self.bad, self.first = size, noisy, set(bad), first
        self._loaded = []

    def __len__(self):
        return self.size

    @property
    def targets(self):
        return np.arange(self.size) % 5

    @property
    def image_sizes(self):
        return [(10, 20) if index % 3 else (20, 10) for index in range(self.size)]

    def __getitem__(self, index):
        self._loaded.append(index)
        if index in self.bad:
            raise ValueError("broken on purpose")
        noise = [torch.rand(()).item(), sample_rng().random()] if self.noisy else [0.0, 0.0]
        return torch.tensor([self.first + index, *noise])


class Drawing(Dataset):
    """Sample i is i, and draws from all three of the process's generators."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()).item(), random.random() + np.random.rand()])


def seed_all(seed):
    """Unlike `seed_everything`, it leaves nothing in the environment."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Stream(IterableDataset):
    def __init__(self, size, first=0):
        self.size, self.first = size, first

    def __iter__(self):
        return (torch.tensor([self.first + index, 0.0, 0.0]) for index in range(self.size))


def ids(batch):
    return [int(row[0]) for row in batch]


def flat(batches):
    return [index for batch in batches for index in ids(batch)]


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [plain(value) for value in batch]
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def assert_same(got, expected):
    """Equal in values, in types and in structure."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert got.is_contiguous() == expected.is_contiguous()
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other)
    else:
        assert got == expected


class Recorder(LightningModule):
    """Keeps every batch, and trains a weight that depends on their order and on torch's generator."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer, self.dropout, self.lr = torch.nn.Linear(3, 1), dropout, 0.01
        self.seen = {"train": [], "val": [], "test": [], "predict": []}

    def loss(self, batch, stage):
        self.seen[stage].append(plain(batch))
        parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list) else [batch]
        rows = torch.cat([part for part in parts if part is not None]).to(self.dtype)
        return self.layer(torch.nn.functional.dropout(rows.sin(), self.dropout, self.training)).square().mean()

    def training_step(self, batch):
        return self.loss(batch, "train")

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", self.loss(batch, "val"), batch_size=1)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.loss(batch, "test")

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.loss(batch, "predict")
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)

    def weights(self):
        return plain(dict(self.state_dict()))


class Texts(Dataset):
    """Sample i is `lengths[i]` times the token i + 1."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.full((self.lengths[index],), index + 1)


class TextsRecorder(Recorder):
    """A `Recorder` for rows of any length."""

    def loss(self, batch, stage):
        self.seen[stage].append(plain(batch))
        return self.layer(batch[:, :1].expand(-1, 3).float().sin()).square().mean()


def trainer(kind=Trainer, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return kind(**{"accelerator": "cpu", "enable_checkpointing": False, "max_epochs": 2, **quiet, **options})


def until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def unseen(value):
    """For a hook that only watches a dataset. One that the step is seen to use would not be read ahead."""
    return weakref.proxy(value)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("lit_prefetch")}


def is_waiting_in(thread, function):
    """Whether `function` is the innermost frame of `thread`, apart from those of `threading`."""
    frame = sys._current_frames().get(thread.ident)
    while frame is not None and frame.f_code.co_filename == threading.__file__:
        frame = frame.f_back
    return frame is not None and frame.f_code is function.__code__


def producers_are_idle():
    """Whether no thread of ours has a batch under way, or leave to begin one."""
    running = [p for p in list(producer._running) if not p._is_closed]
    return not any(p._is_reading or p._is_sending or p._may_read() for p in running)


@contextlib.contextmanager
def nothing_left():
    threads, children = our_threads(), set(multiprocessing.active_children())
    yield
    assert our_threads() <= threads
    assert set(multiprocessing.active_children()) <= children


def python_path(*folders):
    """Return a PYTHONPATH of these folders and `tests/startup`, whose sitecustomize.py speeds up a new Python."""
    return {"PYTHONPATH": os.pathsep.join(map(str, (*folders, ROOT / "tests/startup")))}


def environment_with(changes):
    return {**os.environ, **python_path(ROOT), **(changes or {})}


def checked(done):
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def run(*arguments, check=True, env=None, timeout=170, **options):
    command = [sys.executable, *map(str, arguments)]
    environment = environment_with(env)
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout, **options)
    return checked(done) if check else done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def picture(height=60, width=80, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (max(2, height // 12), max(2, width // 12), 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_folder(root, classes=("cat", "dog"), each=6):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(each):
            picture(50 + 7 * number, 80, 100 * label + number).save(root / name / f"{number}.jpg")
    return root


def _varint(number):
    number, out = number & (1 << 64) - 1, b""
    while number > 127:
        out, number = out + bytes([number & 127 | 128]), number >> 7
    return out + bytes([number])


def _field(number, body):
    return _varint(number << 3 | 2) + _varint(len(body)) + body


def _feature(values):
    if values and isinstance(values[0], bytes):
        return _field(1, b"".join(_field(1, value) for value in values))
    if values and isinstance(values[0], float):
        return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
    return _field(3, _field(1, b"".join(map(_varint, values))))


def example(features, sequences=None):
    """An Example or SequenceExample, encoded by hand so that it shares no code with the reader."""

    def entries(values):
        return b"".join(_field(1, _field(1, name.encode()) + _field(2, body)) for name, body in values.items())

    steps = {name: b"".join(_field(1, _feature(step)) for step in all_) for name, all_ in (sequences or {}).items()}
    context = _field(1, entries({name: _feature(values) for name, values in features.items()}))
    return context + (_field(2, entries(steps)) if steps else b"")


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(payloads):
    lengths = [struct.pack("<Q", len(payload)) for payload in payloads]
    return b"".join(n + masked_crc(n) + p + masked_crc(p) for n, p in zip(lengths, payloads, strict=True))


def write_image_records(path, labels, image=lambda label: picture(40, 56, label)):
    payloads = [example({"image/encoded": [encode(image(n))], "image/class/label": [n]}) for n in labels]
    Path(path).write_bytes(framed(payloads))
    ends = np.cumsum([len(payload) + 16 for payload in payloads])
    index = "".join(f"{end - len(p) - 16} {len(p) + 16}\n" for end, p in zip(ends, payloads, strict=True))
    Path(f"{path}.idx").write_text(index)
    return str(path)
