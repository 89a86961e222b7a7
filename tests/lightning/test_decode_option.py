"""`decode="gpu"` in a trainer, and on simulated streams."""

import dataclasses
import re
import threading
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision import transforms

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule, Prefetcher, PrefetchWarning, paused
from lit_prefetch._prefetch import cuda as our_cuda
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._prefetch.transfer import Transfer
from lit_prefetch._report.advice import Loading, decode_advice
from lit_prefetch._report.stats import StageStats
from lit_prefetch.datasets import ImageFolder, ImageRecords
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop, Views
from lit_prefetch.images._backends import self_check
from lit_prefetch.images._datasets import Reception
from tests.helpers import Recorder, encode, picture, trainer
from tests.images import jpegs, scripts
from tests.images.stand_ins import WithoutKernels, using
from tests.images.test_fuse import facts
from tests.lightning.test_on_simulated_cuda import GPU, Steps, on_the_gpu
from tests.prefetch.simulated_cuda import QueuedTensor, SimulatedCuda, memory_of

pytest.importorskip("triton", "3.6")
from lit_prefetch.images._backends.triton.backend import FOR_INTERPRETER, TritonBackend

pytestmark = pytest.mark.usefixtures("forked")


class OnImages(Recorder):
    def loss(self, batch, stage):
        loss = super().loss(batch[0].float().mean((2, 3)), stage)
        self.seen[stage][-1] = facts(batch)
        return loss


def module(folder, **options):
    splits = ImageFolder(folder, RandomResizedCrop(8)), ImageFolder(folder, CenterCrop(8))
    return PrefetchDataModule(*splits, **{"batch_size": 4, "seed": 0, "device_transform": Normalize(), **options})


def fit(data, *callbacks, model=OnImages, ckpt_path=None, **options):
    seed_everything(0)
    model = model()
    trainer(callbacks=list(callbacks), **options).fit(model, data, ckpt_path=ckpt_path)
    return model


@pytest.mark.slow
def test_a_fit_through_the_kernels(folder, capsys):
    for path in folder.glob("*/*"):
        Image.open(path).resize((16, 12)).save(path, subsampling=0)
    options = {"batch_size": 12, "cache": "10MB"}
    ours, expected = (fit(module(folder, decode=d, **options), limit_val_batches=0) for d in ("gpu", "cpu"))
    assert (ours.seen, ours.weights()) == (expected.seen, expected.weights())
    assert "Images decoded on the GPU: 24 (100%). On the CPU: 0." in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"depth": 0}, {"device_transform": None}, {"worker_type": "process"}], ids=str)
def test_the_datamodule(folder, without_kernels, capsys, options):
    Image.new("RGB", (9, 9)).save(folder / "cat/0.jpg", progressive=True)
    expected = fit(module(folder, **options))
    assert "GPU" not in capsys.readouterr().out
    ours = fit(module(folder, decode="gpu", **options))
    assert (ours.seen, ours.weights()) == (expected.seen, expected.weights())
    assert "Images decoded on the GPU: 22 (91%). On the CPU: 2 (progressive JPEG: 2)." in capsys.readouterr().out


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_callback(folder, without_kernels, capsys, kind, workers):
    data = ImageFolder(folder, RandomResizedCrop(8))
    ours, expected = (
        fit(kind(data, 4, True, num_workers=workers), PrefetchCallback(decode=decode)) for decode in ("gpu", "cpu")
    )
    assert (ours.seen, ours.weights()) == (expected.seen, expected.weights())
    assert "Images decoded on the GPU: 24 (100%)." in capsys.readouterr().out


@pytest.mark.parametrize(("first", "second"), [("cpu", "gpu"), ("gpu", "cpu"), ("gpu", "gpu")])
@pytest.mark.parametrize("kind", ["DataModule", "DataLoader"])
@pytest.mark.each_value_once
def test_a_run_resumes_with_the_other_setting(folder, without_kernels, kind, first, second):
    def arguments(decode):
        if kind == "DataModule":
            return [module(folder, decode=decode)]
        loader = DataLoader(ImageFolder(folder, RandomResizedCrop(8)), 4, True, num_workers=2)
        return [loader, PrefetchCallback(decode=decode, resume=True)]

    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    whole = fit(*arguments(first), saving, enable_checkpointing=True)
    rest = fit(*arguments(second), ckpt_path="step=4.ckpt")
    assert (rest.seen["train"], rest.weights()) == (whole.seen["train"][4:], whole.weights())


PHOTOS = [encode(picture(40, 50, number)) for number in range(12)]
AUGMENTED = transforms.Compose([transforms.RandomResizedCrop(12), transforms.RandAugment(), scripts.FLOATS])


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (scripts.Files(PHOTOS, AUGMENTED)[index] for index in range(worker.id, 12, worker.num_workers))


def script(kind, decode):
    """Return the data and the callbacks of a fit."""
    dataset = Stream() if "stream" in kind else scripts.Files(PHOTOS, AUGMENTED)
    if "DataModule" in kind:
        return [PrefetchDataModule(dataset, batch_size=2, num_workers=2, seed=0, decode=decode)]
    make_loader = (
        pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader if "stateful" in kind else DataLoader
    )
    return [make_loader(dataset, 2, "stream" not in kind, num_workers=2), PrefetchCallback(decode=decode, resume=True)]


def test_a_script_trains_as_without_the_callback(without_kernels, capsys):
    def sometimes_through_numpy(image):
        return scripts.through_numpy(image) if torch.rand(()) < 0.3 else image

    def loader():
        dataset = scripts.Files(PHOTOS, transforms.Compose([sometimes_through_numpy, AUGMENTED]))
        return DataLoader(dataset, 4, True, num_workers=2)

    expected, ours = fit(loader()), fit(loader(), PrefetchCallback(decode="gpu"))
    assert (ours.seen, ours.weights()) == (expected.seen, expected.weights())
    report = capsys.readouterr().out
    assert re.search(r"Images decoded on the GPU: \d+ \([3-9]\d%\)", report)
    assert "most often needed pixels is in through_numpy (" in report


@pytest.mark.parametrize(("first", "second"), [("cpu", "gpu"), ("gpu", "cpu"), ("gpu", "gpu")])
@pytest.mark.parametrize("kind", ["DataModule", "DataModule stream", "DataLoader", "stream", "stateful"])
@pytest.mark.each_value_once
def test_a_script_resumes_with_the_other_setting(without_kernels, capsys, kind, first, second):
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    whole = fit(*script(kind, first), saving, enable_checkpointing=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*its order", PrefetchWarning)
        rest = fit(*script(kind, second), ckpt_path="step=4.ckpt")
    if kind != "stateful":  # torchdata keeps no generators of its workers.
        assert (rest.seen["train"], rest.weights()) == (whole.seen["train"][4:], whole.weights())
    assert len(rest.seen["train"]) == 8
    assert "Images decoded on the GPU: " in capsys.readouterr().out


def test_another_order_of_a_recorded_stream_is_noticed(without_kernels, monkeypatch):
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    fit(*script("stream", "gpu"), saving, enable_checkpointing=True)
    monkeypatch.setattr(Stream, "__iter__", lambda _: (scripts.Files(PHOTOS, AUGMENTED)[index] for index in range(6)))
    with pytest.warns(PrefetchWarning, match="its order"):
        fit(*script("stream", "gpu"), ckpt_path="step=4.ckpt")


class OnTheHost(OnImages):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0].flip(3), batch[1]]


@pytest.mark.parametrize("cause", ["no GPU", "hook", "transfer"])
def test_a_run_that_cannot_use_it_says_so_once(folder, monkeypatch, caplog, capsys, cause):
    if cause == "no GPU":
        monkeypatch.delenv("TRITON_INTERPRET")
    model, transfer = OnTheHost if cause == "hook" else OnImages, cause != "transfer"
    ours, expected = (fit(module(folder, decode=d, transfer=transfer), model=model) for d in ("gpu", "cpu"))
    assert ours.seen == expected.seen
    reason = "no NVIDIA GPU" if cause == "no GPU" else "on the host"
    assert [reason in message for message in caplog.messages if "decode=" in message] == [True]
    assert "The CPU decoded all images, because" in capsys.readouterr().out


def test_a_peek_gets_tensors(folder, without_kernels):
    class Peeking(OnImages):
        def on_train_batch_end(self, *_):
            kinds.append(type(next(iter(self.trainer.train_dataloader))[0]))

    data = ImageFolder(folder, CenterCrop(8))
    for loader in (Loader(data, 4, num_workers=2), DataLoader(data, 4), DataLoader(data, 4, num_workers=1)):
        kinds = []
        fit(loader, PrefetchCallback(decode="gpu"), model=Peeking, max_epochs=1)
        assert kinds == [torch.Tensor] * 3


def test_a_subclass_keeps_its_own_decode(folder, without_kernels, capsys):
    class Mine(PrefetchDataModule):
        def decode(self):
            return "mine"

    fit(data := Mine(ImageFolder(folder, CenterCrop(8)), decode="gpu"))
    assert data.decode() == "mine"
    assert "Images decoded on the GPU: " in capsys.readouterr().out


def test_a_pause_waits_for_a_decode_and_holds_the_next(folder):
    began, may_end, events = threading.Event(), threading.Event(), []

    class Waiting(WithoutKernels):
        def decode(self, *arguments):
            if threading.current_thread() is not threading.main_thread():
                began.set()
                assert may_end.wait(30)
            events.append("decode")
            return super().decode(*arguments)

    loader = Loader(ImageFolder(folder, CenterCrop(8)), 2)
    with using(Waiting()), Prefetcher(loader, "cpu", decode="gpu", device_transform=Normalize()) as batches:
        next(batches := iter(batches))
        assert began.wait(30)
        threading.Timer(0.2, may_end.set).start()
        with paused():
            assert events == ["decode"] * 2
        assert len(list(batches)) == 5


@pytest.mark.parametrize(
    ("kind", "receiver", "share", "is_suggested"),
    [
        ("JPEG", Receiver.DEVICE, 0.9, True),
        ("JPEG", Receiver.DEVICE, 0.1, False),
        ("JPEG", Receiver.HOST, 0.9, False),
        ("JPEG", Receiver.DECODER, 0.9, False),
        ("PNG", Receiver.DEVICE, 0.9, False),
        ("collate_fn", Receiver.DEVICE, 0.9, False),
    ],
)
def test_the_option_is_suggested_where_it_would_help(folder, kind, receiver, share, is_suggested):
    if kind == "PNG":
        for path in folder.glob("*/*"):
            Image.open(path).convert("RGB").save(path, "PNG")
    loader = Loader(ImageFolder(folder, CenterCrop(8)), 4, collate_fn=list if kind == "collate_fn" else None)
    list(loader)
    seconds = loader._source.fusings[0].stats.record_jpeg_seconds / share or 1
    stats = StageStats(seconds=seconds, wait_seconds=seconds / 2)
    assert (decode_advice(stats, Loading(loader, loader._source, Reception(receiver))) is not None) == is_suggested


def test_the_report_of_a_cuda_run_that_waits_on_jpeg_suggests_it(monkeypatch, capsys):
    SimulatedCuda(monkeypatch)
    monkeypatch.setattr(StageStats, "wait_fraction", 0.9)  # The simulator's clock stands still.
    photo = jpegs.jpeg(jpegs.textured(np.random.default_rng(0), 1500, 1500))
    data = PrefetchDataModule(ImageRecords([(photo, 0)] * 16, CenterCrop(8)), batch_size=4, num_workers=0)
    on_the_gpu(max_epochs=1).fit(Steps(), data)
    assert "pass decode='gpu'" in capsys.readouterr().out


def test_the_option_is_suggested_for_a_script_that_waits_on_jpeg():
    with Prefetcher(loader := DataLoader(scripts.Files(PHOTOS), 4, num_workers=1), "cpu") as batches:
        list(batches)
    source = batches._source
    seconds = source.fusings[0].stats.decode_seconds
    for share, is_suggested in ((0.9, True), (0.1, False)):
        stats = StageStats(seconds=seconds / share, wait_seconds=seconds / share / 2)
        assert (decode_advice(stats, Loading(loader, source, Reception(Receiver.DEVICE))) is not None) == is_suggested


class OnStreams(TritonBackend):
    """The real backend, whose launches wait in a simulated stream. Then the interpreter runs them, or nothing does."""

    def __init__(self, cuda, runs_kernels=True):
        super().__init__(GPU, self_check.pass_order(), dataclasses.replace(FOR_INTERPRETER, turns=2))
        self.cuda, self.runs_kernels, self.streams = cuda, runs_kernels, set()

    def launch(self, kernel, grid, *arguments, **options):
        stream, plain = self.cuda.current_stream(GPU), list(map(memory_of, arguments))
        self.streams.add(stream)
        if self.runs_kernels:
            stream.work.append(lambda: kernel[grid](*plain, **options))


def simulate(monkeypatch, favour="compute"):
    monkeypatch.setattr(SimulatedCuda, "tensor_class", QueuedTensor)
    return SimulatedCuda(monkeypatch, favour)


def tiny_files(count):
    """In turn: for the GPU, for the worker, and one that the GPU flags."""
    images = [Image.new("RGB", (8, 8), (40 * n % 256, 90, 7 * n)) for n in range(count)]
    kinds = (jpegs.jpeg, lambda image: jpegs.saved(image, "PNG"), lambda i: jpegs.jpeg(i)[:-2] + b"\xff\xd0\xff\xd9")
    return [(kinds[number % 3](image), number) for number, image in enumerate(images)]


def steps_on_streams(monkeypatch, favour, transform):
    """Return whether each step saw the CPU's batch, and the loader's counters."""
    loader = Loader(ImageRecords(tiny_files(12), transform), 3)
    expected = [images for images, _ in loader]
    cuda = simulate(monkeypatch, favour)
    seen = []
    with using(OnStreams(cuda)) as backend:
        for images, _ in Prefetcher(loader, GPU, depth=0, decode="gpu"):
            seen.append([view.clone() for view in images] if isinstance(images, list) else images.clone())
    cuda.synchronize()
    assert backend.streams == set(cuda.side_streams)
    seen = [list(map(memory_of, images)) if isinstance(images, list) else memory_of(images) for images in seen]
    are_right = [facts(ours) == facts(theirs) for ours, theirs in zip(seen, expected, strict=True)]
    return are_right, loader._source.fusings[0].stats


@pytest.mark.slow
@pytest.mark.parametrize(
    ("favour", "transform"), [("compute", CenterCrop(4)), ("copy", CenterCrop(4)), ("copy", Views([CenterCrop(4)] * 2))]
)
def test_on_simulated_streams(monkeypatch, favour, transform):
    monkeypatch.setattr(Transfer, "_keep_pace", lambda _: None)  # It would hide a missing record_stream.
    are_right, work = steps_on_streams(monkeypatch, favour, transform)
    assert are_right == [True] * 4
    assert (work.gpu_images, work.cpu_images) == (4, {"not JPEG": 4, "unusual or damaged JPEG": 4})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("favour", "owner", "guard"),
    [("compute", Transfer, "_wait_for"), ("copy", Transfer, "_keep_alive"), ("copy", our_cuda.Event, "synchronize")],
)
def test_the_simulation_shows_a_missing_guard(monkeypatch, favour, owner, guard):
    monkeypatch.setattr(Transfer, "_keep_pace", lambda _: None)
    monkeypatch.setattr(owner, guard, lambda *_: None)
    are_right, work = steps_on_streams(monkeypatch, favour, CenterCrop(4))
    assert not all(are_right) or work.gpu_images != 4


def recorded_steps_on_streams(monkeypatch, favour, wrap=lambda loader: loader):
    """Return whether each step saw stock's batch."""
    steps = [transforms.CenterCrop(4), transforms.RandomEqualize(1), transforms.RandomInvert(1), scripts.FLOATS]
    dataset = scripts.Files([file for file, _ in tiny_files(9)], transforms.Compose(steps))
    loader = DataLoader(dataset, 3, num_workers=1)
    expected = [images for images, _ in loader]
    cuda = simulate(monkeypatch, favour)
    with using(OnStreams(cuda)) as backend:
        seen = [images.clone() for images, _ in Prefetcher(wrap(loader), GPU, depth=0, decode="gpu")]
    cuda.synchronize()
    assert backend.streams == set(cuda.side_streams)
    return [facts(memory_of(ours)) == facts(theirs) for ours, theirs in zip(seen, expected, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(("favour", "guard"), [("compute", "_wait_for"), ("copy", "_keep_alive")])
@pytest.mark.parametrize("has_guard", [True, False])
def test_a_script_on_simulated_streams(monkeypatch, favour, guard, has_guard):
    monkeypatch.setattr(Transfer, "_keep_pace", lambda _: None)
    if not has_guard:
        monkeypatch.setattr(Transfer, guard, lambda *_: None)
    assert all(recorded_steps_on_streams(monkeypatch, favour)) == has_guard


@pytest.mark.slow
@pytest.mark.parametrize("favour", ["compute", "copy"])
def test_a_wrapper_that_moves_its_batches_on_simulated_streams(monkeypatch, favour):
    class LikeTimms:
        device = GPU

        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            for images, labels in self.loader:
                yield images.to(device=GPU, non_blocking=True), labels

    monkeypatch.setattr(pytest.importorskip("timm.data.loader"), "PrefetchLoader", LikeTimms)
    monkeypatch.setattr(Transfer, "_keep_pace", lambda _: None)
    assert all(recorded_steps_on_streams(monkeypatch, favour, LikeTimms))


def test_scratch_memory_is_freed_before_the_step_and_a_trial_of_the_tuner_holds_as_much(monkeypatch):
    cuda, live = simulate(monkeypatch), []

    class Tuned(Steps):
        def train_dataloader(self):
            return Loader(ImageRecords(tiny_files(1) * 8, CenterCrop(4)), self.batch_size)

    model = Tuned(lambda _: live.append(cuda.live))
    tuning = on_the_gpu(PrefetchCallback(0, device_depth=1, decode="gpu"), max_epochs=1)
    with using(OnStreams(cuda, runs_kernels=False)):
        Tuner(tuning).scale_batch_size(model, steps_per_trial=1, max_trials=2)
        in_trials = min(live)
        live.clear()
        cuda.synchronize()
        tuning.fit(model)
    # A batch is its images and its labels.
    assert min(live) == 2
    assert in_trials == 2 * 3 + 1


def test_the_report_names_persistent_workers_that_were_started_without_it(folder, without_kernels, capsys):
    loader = DataLoader(ImageFolder(folder, CenterCrop(8)), 4, num_workers=1, persistent_workers=True)
    list(loader)
    fit(loader, PrefetchCallback(decode="gpu"))
    assert "Persistent workers that were already running send it none" in capsys.readouterr().out


def test_no_cache_is_suggested_for_the_few_files_that_the_cpu_decodes(folder, without_kernels, monkeypatch, capsys):
    Image.new("RGB", (9, 9)).save(folder / "cat/0.jpg", progressive=True)
    monkeypatch.setattr(StageStats, "wait_fraction", 0.9)
    for decode in ("cpu", "gpu"):
        fit(module(folder, decode=decode))
        assert ("pass cache=" in capsys.readouterr().out) == (decode == "cpu")
