"""Under `decode="gpu"`, an unchanged script gives stock's batches.

Most tests put Pillow in the place of the kernels. `test_triton_steps.py` holds the kernels to Pillow.
"""

import copy
import functools
import pickle
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset
from torchvision import datasets as tv_datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from lit_prefetch import Loader, Prefetcher, datasets
from lit_prefetch._utils import envelope
from lit_prefetch._utils.nesting import leaves
from lit_prefetch.images import CenterCrop, _datasets
from lit_prefetch.images._augmentations import KINDS
from lit_prefetch.images._deferred import recorded_packer, reused_memory
from lit_prefetch.images._fusing.deferred import NEEDED_BY_A_CALL
from lit_prefetch.images._fusing.recording import crop_draws, self_check, steps
from tests.helpers import encode, picture, seed_all, until
from tests.images import jpegs, scripts
from tests.images.scripts import CLASSIC, FLOATS, SMALL, Files
from tests.images.stand_ins import on_the_cpu
from tests.selection import extra

pytestmark = pytest.mark.usefixtures("forked", "without_kernels")
PHOTOS = [encode(picture(40 + number, 64 - number, number)) for number in range(12)]


def facts(batches):
    def one(x):
        x = getattr(x, "images", x)
        if not torch.is_tensor(x):
            return x
        return type(x), x.dtype, x.shape, x.stride(), vars(x), x.flatten().view(torch.uint8).numpy().tobytes()

    return [[type(batch), *map(one, leaves(batch))] for batch in batches]


def epochs_of(loader, count=2):
    seed_all(0)
    return [facts(loader) for _ in range(count)]


def compare(make_loader, **options):
    """Return the counters, once two epochs are found equal to stock's."""
    expected = epochs_of(make_loader())
    with Prefetcher(make_loader(), "cpu", decode="gpu", **options) as ours:
        assert epochs_of(ours) == expected
    (fusing,) = ours._source.fusings
    return fusing.stats


def made_on_the_gpu(stats):
    """The stand-in for the kernels flags some files."""
    return stats.gpu_images + stats.cpu_images["flagged"]


def loader_of(dataset, **options):
    return lambda: DataLoader(copy.deepcopy(dataset), **{"batch_size": 4, "num_workers": 1, **options})


def with_step(step, floats=FLOATS):
    return loader_of(Files(PHOTOS, v1.Compose([SMALL, step, floats])), persistent_workers=True)


def augmentations(t):
    bilinear = v1.InterpolationMode.BILINEAR
    return [
        t.RandAugment(4),
        t.TrivialAugmentWide(interpolation=bilinear),
        t.AutoAugment(),
        t.ColorJitter(0.8, 0.8, 0.8, 0.5),
        t.RandomGrayscale(0.5),
        t.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, bilinear, fill=(1, 2, 3)),
        t.RandomCrop((20, 24), 4),
        t.Compose([t.RandomRotation(30, expand=True), t.CenterCrop(22), t.RandomVerticalFlip()]),
    ]


RECORDED = [
    *augmentations(v1),
    *augmentations(v2),
    scripts.table_changed_afterwards,
    scripts.noisy_table,
    lambda image: image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))),
    lambda image: ImageOps.expand(image, 3, "blue").transpose(Image.Transpose.ROTATE_90),
    v1.RandomResizedCrop((9, 30)),
    v1.Compose([v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.Resize(30, v1.InterpolationMode.BICUBIC), v1.RandAugment()]),
]
FORCING = [
    scripts.through_numpy,
    scripts.drawn_on_after_a_flip,
    copy.deepcopy,
    lambda image: pickle.loads(pickle.dumps(image)),
    lambda image: image.filter(ImageFilter.BLUR),
    lambda image: ImageOps.autocontrast(image, 2),
    lambda image: Image.blend(ImageEnhance.Contrast(image).enhance(0.5), ImageEnhance.Color(image).enhance(2), 0.2),
    v1.Compose([v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.Resize((9, 9), Image.Resampling.LANCZOS), v1.RandAugment()]),
    v1.AugMix(),
    v2.GaussianBlur(3),
    v1.RandomPerspective(p=1),
    v1.RandomCrop(20, 4, padding_mode="reflect"),
]
CONVERSIONS = {
    "bytes": v1.PILToTensor(),
    "reference recipe": v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.RandomErasing(1)]),
    "by hand": lambda image: v1.PILToTensor()(image).float().div_(255) * 2 - 1,
    "a table for each row": lambda image: v1.ToTensor()(image) * random.random(),
    "erased twice": v1.Compose([FLOATS, v1.RandomErasing(1, value="random"), v1.RandomErasing(1, value=(1, 2, 3))]),
    "bfloat16": v2.Compose([v2.ToImage(), v2.ToDtype(torch.bfloat16, True), v2.Normalize([0.4], [0.3])]),
    "v2 in place": v2.Compose(
        [
            v2.ToImage(),
            v2.ToDtype(torch.float32, True),
            v2.Normalize([0.4], [0.3], inplace=True),
            v2.RandomErasing(1, value="random"),
            v2.ToPureTensor(),
        ]
    ),
}


@pytest.mark.parametrize("step", RECORDED, ids=range(len(RECORDED)))
def test_an_augmentation_is_left_to_the_gpu(step):
    stats = compare(with_step(step))
    assert (made_on_the_gpu(stats), stats.forcing_calls) == (24, {})


@pytest.mark.parametrize("floats", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_conversion_is_left_to_the_gpu(floats):
    assert made_on_the_gpu(compare(with_step(v1.RandomHorizontalFlip(), floats))) == 24


@pytest.mark.parametrize("step", FORCING, ids=range(len(FORCING)))
def test_a_call_that_needs_pixels_costs_only_its_own_row(step):
    stats = compare(with_step(lambda image: step(image).resize((24, 20)) if random.random() < 0.5 else image))
    assert 0 < stats.cpu_images[NEEDED_BY_A_CALL] == 24 - made_on_the_gpu(stats) < 24


@pytest.mark.parametrize(
    "floats",
    [
        v1.Compose([v1.ToTensor(), v1.RandomErasing(0.5), v1.Normalize([0.4], [0.3])]),
        v1.Compose([FLOATS, v1.RandomHorizontalFlip()]),
        v1.Compose([v1.Grayscale(), v1.ToTensor()]),
        v2.Compose([v2.ToImage(), v2.RandomResizedCrop(9), v2.ToDtype(torch.float32, True)]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float64, True)]),
    ],
    ids=["normalized after erasing", "flipped tensor", "one channel", "tensor geometry", "doubles"],
)
def test_a_tensor_that_needs_its_values(floats):
    assert compare(with_step(v1.RandomAutocontrast(), floats)).cpu_images[NEEDED_BY_A_CALL] > 0


def test_the_call_that_forced_pixels_is_named():
    (caller,) = compare(with_step(scripts.through_numpy)).forcing_calls
    assert caller.startswith(f"through_numpy ({scripts.__file__}:")


def test_a_step_that_the_gpu_gets_wrong_stays_on_the_cpu(monkeypatch):
    monkeypatch.setattr(_datasets, "gpu_steps", lambda _: KINDS - {"hue"})
    stats = compare(with_step(v1.Compose([v1.RandomEqualize(1), v1.RandomApply([v1.ColorJitter(hue=0.3)])])))
    assert 0 < stats.cpu_images[NEEDED_BY_A_CALL] == 24 - made_on_the_gpu(stats) < 24


def test_steps_on_a_far_larger_image_stay_on_the_cpu(monkeypatch):
    monkeypatch.setattr(recorded_packer, "_PIXELS_FOR_STEPS", 8000)
    stats = compare(loader_of(Files(PHOTOS, v1.Compose([v1.RandomEqualize(1), v1.RandomCrop(8), FLOATS]))))
    assert stats.cpu_images == {recorded_packer.LARGE_STEPS: 24}


@pytest.mark.parametrize(("side", "calls"), [(32, 0), (64, 16 * 9)])
def test_images_in_memory_leave_their_augmentations_to_the_gpu_unless_they_are_tiny(side, calls):
    arrays = [np.array(picture(side, side, seed)) for seed in range(8)]
    transform = v1.Compose([v1.ColorJitter(0.4, 0.4, 0.4), v1.RandomCrop(side, 4), FLOATS])
    stats = compare(loader_of(Files(arrays, transform, Image.fromarray)))
    assert stats.recorded_calls == calls


@pytest.mark.parametrize(
    ("options", "on_the_gpu"),
    [
        ({"collate_fn": scripts.stacking}, 24),
        ({"pin_memory": True, "num_workers": 2, "shuffle": True}, 24),
        ({"batch_size": 1}, 24),
        ({"collate_fn": scripts.mixing}, 0),
        ({"collate_fn": scripts.Box}, 0),
        ({"collate_fn": scripts.tagging}, 0),
        ({"collate_fn": list}, 0),
        ({"batch_size": None}, 0),
    ],
    ids=lambda value: str(getattr(value, "keys", lambda: value)()),
)
@pytest.mark.parametrize("kind", [DataLoader, functools.partial(Loader, seed=0, worker_type="process")])
@pytest.mark.each_value_once
def test_collation(kind, options, on_the_gpu):
    stats = compare(lambda: kind(Files(PHOTOS), **{"batch_size": 4, "num_workers": 1, **options}))
    assert made_on_the_gpu(stats) == on_the_gpu


def test_a_bare_stack_keeps_its_layout():
    def collate(samples):
        return torch.stack([image for image, _ in samples])

    for batch_size in (1, 4):
        compare(
            loader_of(Files(PHOTOS, v1.Compose([SMALL, v1.PILToTensor()])), collate_fn=collate, batch_size=batch_size)
        )


def test_an_image_beside_a_mask_and_a_text():
    assert made_on_the_gpu(compare(loader_of(scripts.WithMaskAndText(PHOTOS)))) == 24


def test_tensors_that_a_dataset_keeps_and_edits():
    assert made_on_the_gpu(compare(loader_of(scripts.Remembering(PHOTOS), persistent_workers=True))) == 18


@pytest.mark.parametrize("open_file", [scripts.opened, scripts.opened_upright, scripts.opened_and_edited])
@pytest.mark.parametrize("cache", [None, "10MB"])
@pytest.mark.each_value_once
def test_every_kind_of_file(open_file, cache):
    rng = np.random.default_rng(0)
    files = [
        *jpegs.for_the_gpu(rng),
        *(data for data, _ in jpegs.for_the_cpu(rng)),
        *jpegs.damaged_files(rng, 60, 30, 40),
    ]
    transform = v1.Compose([v1.RandomResizedCrop((20, 24)), v1.RandomHorizontalFlip(), v1.RandAugment(), FLOATS])
    stats = compare(loader_of(scripts.Forgiving(files, transform, open_file), batch_size=16), cache=cache)
    assert (stats.gpu_images > 0) == (open_file is not scripts.opened_and_edited)


@pytest.mark.slow
def test_every_real_image(real_data):
    paths = [path for path in sorted(real_data.glob("images/**/*")) if path.is_file() and path.stat().st_size < 600_000]
    files = [path.read_bytes() for path in paths]
    assert compare(loader_of(scripts.Forgiving(files, open_file=scripts.opened_upright), batch_size=16)).gpu_images


@pytest.mark.parametrize("floats", [v1.Normalize([0], [0]), v1.Normalize([0, 0], [1, 1])])
def test_an_error_is_the_librarys_own(floats):
    make_loader = loader_of(Files(PHOTOS, v1.Compose([SMALL, v1.ToTensor(), floats])))
    with pytest.raises((ValueError, RuntimeError)) as expected:
        make_loader().dataset[0]
    with pytest.raises(expected.type) as found:
        list(Prefetcher(make_loader(), "cpu", decode="gpu"))
    assert str(expected.value).splitlines()[-1] in str(found.value)


def test_crops_are_drawn_as_torchvision_draws_them():
    def boxes(draw):
        seed_all(0)
        sizes = [(random.randint(1, 700), random.choice([1, 30, 500])) for _ in range(2000)]
        options = [((0.08, 1.0), (0.75, 4 / 3)), ([0.9, 1.5], [0.1, 0.2]), ((1, 1), (1, 2))]
        return [draw(Image.new("1", size), *random.choice(options)) for size in sizes], torch.rand(()).item()

    original = v1.RandomResizedCrop.get_params
    assert boxes(crop_draws.wrapper(original)) == boxes(original)
    assert self_check.draws_alike(original, crop_draws.wrapper(original))
    assert not self_check.draws_alike(original, lambda image, scale, _: original(image, scale, (0.75, 1.3)))


@pytest.mark.slow
def test_compiled_code_gets_tensors_with_memory():
    compiled = torch.compile(lambda image: image * image)
    compiled(torch.zeros(3, 20, 24))

    def collate(samples):
        return torch.stack([compiled(image) for image, _ in samples])

    compare(loader_of(Files(PHOTOS), collate_fn=collate, persistent_workers=True))


def test_it_needs_no_c_kernel():
    with on_the_cpu("pillow"):
        assert made_on_the_gpu(compare(with_step(v1.RandAugment()))) == 24


def test_views_of_one_file_send_it_once():
    lightly = pytest.importorskip("lightly.transforms")
    assert made_on_the_gpu(compare(loader_of(Files(PHOTOS, lightly.SimCLRTransform(20))))) == 24


@pytest.mark.parametrize("kind", [tv_datasets.ImageFolder, datasets.ImageFolder])
def test_image_folders(folder, kind):
    assert made_on_the_gpu(compare(loader_of(kind(folder, transform=CLASSIC)))) == 24


def test_a_script_beside_a_built_in_crop(folder):
    own = Files(PHOTOS, v1.Compose([v1.Resize((8, 8)), v1.PILToTensor()]))
    assert compare(
        loader_of(ConcatDataset([datasets.ImageFolder(folder, CenterCrop(8)), own]), shuffle=True)
    ).gpu_images


@pytest.mark.parametrize("options", [{}, {"use_prefetcher": False}, {"persistent_workers": False, "re_prob": 0.5}])
def test_timms_loader(folder, options):
    timm = pytest.importorskip("timm.data")
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "num_workers": 1, "device": torch.device("cpu"), **options}
    stats = compare(lambda: timm.create_loader(timm.ImageDataset(str(folder)), 16, 4, True, **options))
    assert made_on_the_gpu(stats) == 24


def test_hugging_face_datasets(folder):
    library = pytest.importorskip("datasets")
    table = library.Dataset.from_dict({"image": sorted(map(str, folder.glob("*/*")))})
    table = table.cast_column("image", library.Image())
    table.set_transform(lambda rows: {"image": [CLASSIC(image.convert("RGB")) for image in rows["image"]]})
    assert made_on_the_gpu(compare(lambda: DataLoader(table, 4, num_workers=1))) == 24


@pytest.mark.parametrize("how", ["DataLoader", "WebLoader", "with_epoch", "Loader", "rebatched"])
def test_webdataset(how):
    library = pytest.importorskip("webdataset")
    with tarfile.open("shard.tar", "w") as shard:
        for number, data in enumerate(PHOTOS):
            Path(f"{number}.jpg").write_bytes(data)
            shard.add(f"{number}.jpg")

    def samples():
        return library.WebDataset("shard.tar", shardshuffle=False).decode("pil").to_tuple("jpg").map_tuple(CLASSIC)

    def web_loader():
        return library.WebLoader(samples().batched(4), batch_size=None, num_workers=1)

    make_loader = {
        "DataLoader": lambda: DataLoader(samples(), 4, num_workers=1),
        "WebLoader": web_loader,
        "with_epoch": lambda: web_loader().with_epoch(6),
        "Loader": lambda: Loader(samples(), 4, num_workers=1, seed=0),
        "rebatched": lambda: web_loader().unbatched().batched(3),
    }[how]
    assert made_on_the_gpu(compare(make_loader)) == {"with_epoch": 48, "rebatched": 0}.get(how, 24)


def test_torchdatas_loader():
    library = pytest.importorskip("torchdata.stateful_dataloader")
    assert made_on_the_gpu(compare(lambda: library.StatefulDataLoader(Files(PHOTOS), 4, num_workers=2))) == 24


def test_a_stream_whose_workers_end_with_samples_left_over():
    class Stream(IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return (Files(PHOTOS)[index] for index in range(worker.id, 12, worker.num_workers))

    assert made_on_the_gpu(compare(lambda: Loader(Stream(), 4, num_workers=2, seed=0))) == 16


@pytest.mark.slow
@pytest.mark.parametrize("method", [extra("spawn"), "forkserver"])
def test_workers_that_are_not_forked(method):
    make_loader = loader_of(Files(PHOTOS), multiprocessing_context=method, persistent_workers=True)
    assert made_on_the_gpu(compare(make_loader)) == 24


def test_persistent_workers_give_tensors_to_a_later_reader():
    def second_epoch(first_reader):
        seed_all(0)
        loader = with_step(v1.RandAugment(), CONVERSIONS["erased twice"])()
        list(first_reader(loader))
        return facts(loader)

    assert second_epoch(lambda loader: Prefetcher(loader, "cpu", decode="gpu")) == second_epoch(iter)


def test_the_training_process_is_not_patched():
    before = dict(vars(torch.Tensor)), Image.blend
    with Prefetcher(with_step(v1.RandAugment())(), "cpu", decode="gpu") as batches:
        for _ in batches:
            assert (dict(vars(torch.Tensor)), Image.blend) == before


def test_without_workers_it_says_what_to_do(caplog):
    assert not compare(loader_of(Files(PHOTOS), num_workers=0)).gpu_images
    assert "give it num_workers" in caplog.text


@pytest.mark.parametrize("broken", ["augmentations", "tensors", "torch"])
def test_after_a_failed_self_check_the_cpu_does_it_all(monkeypatch, caplog, broken):
    if broken == "augmentations":
        monkeypatch.setattr(steps, "Hue", lambda shift, hue=steps.Hue: hue(shift + 1))
    elif broken == "tensors":
        monkeypatch.setattr(self_check, "_USES", (lambda image: len(vars(image)),))
    else:
        monkeypatch.delattr(torch._C, "_set_throw_on_mutable_data_ptr")
    stats = compare(loader_of(Files(PHOTOS, v1.Compose([v1.RandomResizedCrop(64), FLOATS])), num_workers=2))
    assert (stats.gpu_images, stats.packed_images) == (0, 24)
    assert caplog.text.count("decode='gpu' is not in use, because") == 1


class TestSharedMemory:
    @pytest.fixture(autouse=True)
    def lending_any_size(self, monkeypatch):
        monkeypatch.setattr(reused_memory, "_FEWEST_BYTES", 0)
        monkeypatch.setattr(envelope, "_MAX_BYTES_BY_VALUE", 0)

    @pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
    def test_it_is_used_again(self, monkeypatch, strategy):
        def counted(*arguments, new=reused_memory.bytes_for_collate):
            with open("buffers", "a") as file:
                file.write("+")
            return new(*arguments)

        monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
        monkeypatch.setattr(reused_memory, "bytes_for_collate", counted)
        compare(loader_of(Files(PHOTOS[:1] * 80), persistent_workers=True))
        assert 1 <= len(Path("buffers").read_text()) <= 8

    def test_it_is_not_written_while_a_batch_waits(self):
        """The first batch is slow, so the other worker's all arrive and wait for it."""

        class SlowStart(Files):
            def __getitem__(self, index):
                if index == 0:
                    until(Path("ahead").exists)
                elif index == 23:
                    Path("ahead").touch()
                return super().__getitem__(index)

        def make_loader():
            Path("ahead").unlink(missing_ok=True)
            return DataLoader(SlowStart(PHOTOS * 2), 2, num_workers=2, prefetch_factor=6)

        compare(make_loader)
