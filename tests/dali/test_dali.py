import gc
import io
import itertools
import pickle
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image

from lit_prefetch import DataError, Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch.dali import DaliIterator, DaliTFRecords
from lit_prefetch.datasets import TFRecordImages
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from tests.helpers import Recorder, example, flat, framed, nothing_left, our_threads, trainer, write_image_records

dali = pytest.importorskip("nvidia.dali")


@pytest.fixture(autouse=True)
def records(isolated):
    write_image_records("records", range(11))


def graph(encoded, labels, decoder):
    return dali.fn.random_resized_crop(dali.fn.decoders.image(encoded, device=decoder), size=8)


def users_iterator(shard_id=0, num_shards=1, device_id=None, seed=1, shuffle=True, pad=True, **options):
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    tfrecord, pipeline = dali.tfrecord, dali.Pipeline(4, 1, device_id, seed=seed)
    features = {
        "image/encoded": tfrecord.FixedLenFeature((), tfrecord.string, ""),
        "image/class/label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
    }
    with pipeline:
        record = dali.fn.readers.tfrecord(
            path="records", index_path="records.idx", features=features, name="reader", pad_last_batch=pad,
            shard_id=shard_id, num_shards=num_shards, random_shuffle=shuffle, initial_fill=8,
        )  # fmt: skip
        pipeline.set_outputs(graph(record["image/encoded"], None, "cpu"), record["image/class/label"])
    return DALIGenericIterator(pipeline, ["image", "label"], reader_name="reader", **options)


def ours(shuffle=False, **options):
    return DaliTFRecords("records", RandomResizedCrop(8), **{"batch_size": 4, "shuffle": shuffle, **options})


KINDS = {
    "ours": ours,
    "graph": lambda shuffle: DaliTFRecords("records", graph=graph, batch_size=4, shuffle=shuffle),
    "factory": lambda shuffle: DaliIterator(lambda **given: users_iterator(shuffle=shuffle, **given)),
    "ready": lambda shuffle: DaliIterator(users_iterator(shuffle=shuffle)),
    "auto_reset": lambda shuffle: DaliIterator(users_iterator(shuffle=shuffle, auto_reset=True)),
}


def labels(batches):
    return [label for _, batch in batches for label in batch.tolist()]


class Model(Recorder):
    def loss(self, batch, stage):
        images, labels = batch
        assert labels.dtype == torch.int64 and labels.shape == images.shape[:1]
        return super().loss(torch.stack([labels, images.flatten(1).sum(1), labels], 1).float(), stage)


@pytest.mark.parametrize("crop", [CenterCrop(24), RandomResizedCrop(24)])
@pytest.mark.parametrize("normalize", [None, Normalize()])
def test_batches_are_those_of_tfrecord_images(crop, normalize):
    options = {"batch_size": 5, "shuffle": True, "seed": 2}
    loader = DaliTFRecords("records", crop, normalize=normalize, **options)
    batches, expected = (
        list(pickle.loads(pickle.dumps(loader))),
        list(Loader(TFRecordImages("records", crop), **options)),
    )
    assert len(loader) == len(batches) == 3 and batches[2][1].shape == (1,)
    for batch, wanted in zip(batches, expected, strict=True):
        images = normalize(wanted[0]) if normalize else wanted[0]
        assert type(batch) is list and torch.equal(batch[1], wanted[1]) and batch[0].dtype == images.dtype
        assert (batch[0].float() - images).abs().mean() < (0.06 if normalize else 3.5)


@pytest.mark.parametrize("buffer", [None, 64])
def test_classes_stored_in_order_are_mixed_in_the_first_batch(buffer):
    path = write_image_records("sorted", [n // 20 for n in range(400)], lambda _: Image.new("RGB", (8, 8)))
    loader = DaliTFRecords(path, CenterCrop(8), batch_size=32, shuffle=True, shuffle_buffer=buffer)
    served = labels(loader)
    assert len(set(served[:32])) > 8 and sorted(served) == [n // 20 for n in range(400)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_sanity_check_and_early_exits_lose_nothing(kind):
    model, names = Model(), set()
    data = PrefetchDataModule(KINDS[kind](True), KINDS[kind](False))
    look = LambdaCallback(on_train_batch_end=lambda *_: names.update(thread.name for thread in our_threads()))
    with nothing_left():
        trainer(max_epochs=3, limit_train_batches=2, callbacks=[look, PrefetchCallback()]).fit(model, data)
    assert flat(model.seen["val"]) == list(range(8)) + list(range(11)) * 3
    assert all(len(set(flat(model.seen["train"][at : at + 2]))) == 8 for at in (0, 2, 4))
    assert all("worker" in name for name in names)
    list(itertools.islice(data.val, 1))
    assert labels(data.val) == list(range(11))


@pytest.mark.parametrize("kind", ["ours", "graph", "factory"])
def test_resume(kind):
    def fit(checkpoint=None, **options):
        model, runner = Model(), trainer(max_epochs=3, **options)
        runner.fit(model, PrefetchDataModule(KINDS[kind](True), seed=0), ckpt_path=checkpoint)
        runner.save_checkpoint("last.ckpt")
        return model.seen["train"]

    unbroken, resumed = fit(), fit(max_steps=4) + fit("last.ckpt")
    assert flat(resumed) == flat(unbroken) and (kind == "graph" or resumed == unbroken)


@pytest.mark.parametrize("world", [2, 3, 5])
def test_each_record_once_on_any_ranks(world):
    for make in (
        lambda rank: ours(rank=rank, world_size=world),
        lambda rank: DaliIterator(users_iterator(rank, world)),
    ):
        ranks = list(map(make, range(world)))
        for _ in range(2):
            batches = [[batch[: 2 * (not loader.batch_padding)] for batch in loader] for loader in ranks]
            assert {len(own) for own in batches} == {len(ranks[0])}
            assert sorted(labels(batch for own in batches for batch in own if batch)) == list(range(11))


def test_options():
    assert labels(ours(last_batch="drop", label_offset=-1)) == list(range(1, 9))
    assert len(labels(DaliIterator(users_iterator, drop_last=True))) == 8
    with pytest.raises(ValueError, match="pad_last_batch"):
        DaliIterator(users_iterator(pad=False))


def test_a_damaged_record_comes_in_its_place():
    data = bytearray(Path("records").read_bytes())
    data[-30] ^= 1
    Path("records").write_bytes(data)
    batches = iter(ours())
    assert labels(itertools.islice(batches, 2)) == list(range(8))
    with pytest.raises(DataError, match="record 10 at offset"):
        next(batches)


def test_without_dali_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(ImportError, match=r"dali-cuda12.*dali-cuda13"):
        ours()


@pytest.mark.usefixtures("forked")
def test_a_forked_worker_does_not_collect_an_inherited_pipeline():
    """Its destructor would wait for threads that the child does not have."""
    gc.disable()
    try:
        garbage = [users_iterator()]
        garbage.append(garbage)
        del garbage
        loader = Loader([0], collate_fn=lambda _: gc.collect() >= 0, num_workers=1, timeout=20)
        assert list(loader) == [True]
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "CMYK", "cut short", "bad table"])
def test_odd_images_come_out_as_from_tfrecord_images(kind):
    image, file = Image.new("RGBA", (16, 16), (200, 30, 30, 0 if kind in ("PNG", "WEBP") else 255)), io.BytesIO()
    is_jpeg = kind not in ("PNG", "GIF", "WEBP")
    (image.convert("CMYK" if kind == "CMYK" else "RGB") if is_jpeg else image).save(file, "JPEG" if is_jpeg else kind)
    data = file.getvalue()
    scan = data.find(b"\xff\xda") + 6
    data = {"cut short": data[:-9], "bad table": data[:scan] + b"\x33" + data[scan + 1 :]}.get(kind, data)
    Path("odd").write_bytes(framed([example({"image/encoded": [data], "image/class/label": [0]})]))
    if " " in kind:
        with pytest.raises(DataError, match=r"odd.*record 0"):
            list(DaliTFRecords("odd", CenterCrop(8)))
    else:
        ((images, _),) = DaliTFRecords("odd", CenterCrop(8))
        assert torch.equal(images[0].cpu(), TFRecordImages("odd", CenterCrop(8))[0][0])
