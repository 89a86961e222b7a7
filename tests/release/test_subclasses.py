"""Subclasses and copies of the public datasets and samplers keep the names that users choose for themselves."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

from lit_prefetch import Loader, datasets, samplers
from lit_prefetch.images import CenterCrop
from tests.datasets.formats import frame, labelled, write_parquet, write_tars
from tests.helpers import Numbers, plain, write_image_records
from tests.samplers.cases import InFiles

COMMON_NAMES = (
    "cache cached config count data load loader name paths prepare read reader records store "
    "_cache _cached _data _index _labels _load _paths _read _reader _records _sample _sizes _store _transform"
).split()
DATASET_NAMES = [
    *COMMON_NAMES,
    *"fingerprint images items labels load_run payloads read_ahead samples shards spans _files _shards".split(),
]
SAMPLER_NAMES = [*COMMON_NAMES, *"count_steps epoch indices inputs is_lazy is_pure is_sharded order plan seed".split()]
CROP = CenterCrop(8)


def index_file(folder):
    Path("index.txt").write_text("".join(f"{path},{label}\n" for path, label in labelled(folder)))
    return "index.txt"


def token_file():
    np.arange(50, dtype=np.uint16).tofile("tokens.bin")
    return "tokens.bin"


def keys_of(record):
    return sorted(record)


# Each makes the arguments of its class from a folder of photos.
DATASETS = {
    "ImageFolder": lambda folder: ([folder, CROP, "1MB"], {}),
    "ImageRecords": lambda folder: ([labelled(folder), CROP], {"cache": "1MB"}),
    "ImageTable": lambda folder: ([frame(folder), CROP], {"path": "file", "label": "animal", "root": folder}),
    "IndexFile": lambda folder: ([index_file(folder)], {"image_size": 8}),
    "ParquetImages": lambda folder: ([write_parquet(folder), CROP], {}),
    "ParquetRecords": lambda folder: ([write_parquet(folder)], {"columns": ["label"]}),
    "TFRecordImages": lambda folder: ([write_image_records("records", range(1, 7)), CROP], {}),
    "TFRecords": lambda folder: ([write_image_records("records", range(1, 7))], {}),
    "TarImages": lambda folder: ([write_tars(folder), CROP], {}),
    "TarRecords": lambda folder: ([write_tars(folder)], {}),
    "TokenFiles": lambda folder: ([token_file(), 4], {"dtype": "uint16"}),
}
SAMPLERS = {
    "AspectBuckets": [[(8, 16), (16, 8)]],
    "Identity": [2],
    "LengthBuckets": [range(40)],
    "Mixture": [{"a": 1, "b": 2}],
    "MultiFold": [2],
    "MultiLevel": [],
    "Replicated": [],
    "RowGroups": [],
    "Sequential": [],
    "Shuffle": [],
    "Weighted": [],
}
SAMPLER_OPTIONS = {"LengthBuckets": {"max_tokens": 100}}


def with_attributes(base, names, before_init):
    """A subclass that keeps a dict of its own under each name."""

    class Own(base):
        def __init__(self, *arguments, **options):
            if not before_init:
                super().__init__(*arguments, **options)
            for name in names:
                setattr(self, name, {"own": name})
            if before_init:
                super().__init__(*arguments, **options)

    return Own


def with_methods(base, names):
    """A subclass with a helper of each name, which only its own code may call."""

    def helper(self, first, second, third):
        raise AssertionError("the subclass's helper was called")

    return type("Own", (base,), dict.fromkeys(names, helper))


def subclasses(base, names):
    return [with_attributes(base, names, False), with_attributes(base, names, True), with_methods(base, names)]


def two_epochs(dataset, **options):
    with Loader(dataset, 4, seed=0, **options) as loader:
        batches = [plain(list(loader)) for _ in range(2)]
        return batches, loader.state_dict()["dataset"].partition(" ")[2]


def test_every_public_class_is_tried():
    assert {*DATASETS, "Records"} == set(datasets.__all__)
    assert {*SAMPLERS, "Sampler"} == set(samplers.__all__)


@pytest.mark.parametrize("name", DATASETS)
def test_a_subclass_of_a_dataset_gives_the_same_samples_and_keeps_its_own_members(folder, name):
    base = getattr(datasets, name)
    arguments, options = DATASETS[name](folder)
    expected = two_epochs(base(*arguments, **options))
    made = [kind(*arguments, **options) for kind in subclasses(base, DATASET_NAMES)]
    for dataset in made:
        assert two_epochs(dataset) == expected
    for dataset in made[:2]:
        assert [getattr(dataset, own) for own in DATASET_NAMES] == [{"own": own} for own in DATASET_NAMES]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_subclass_of_a_sampler_gives_the_same_order(name):
    base = getattr(samplers, name)
    data = {"a": Numbers(9), "b": Numbers(20, first=100)} if name == "Mixture" else InFiles(40)
    expected = two_epochs(data, sampler=base(*SAMPLERS[name], **SAMPLER_OPTIONS.get(name, {})))
    for kind in subclasses(base, SAMPLER_NAMES):
        assert two_epochs(data, sampler=kind(*SAMPLERS[name], **SAMPLER_OPTIONS.get(name, {}))) == expected


def test_subclasses_of_the_two_base_classes_keep_their_own_members(folder):
    class Photos(datasets.Records):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return labelled(folder)[index]

    class Backwards(samplers.Sampler):
        def indices(self, dataset, seed, epoch):
            return range(len(dataset))[::-1]

    expected = two_epochs(datasets.ImageRecords(Photos(), CROP), sampler=Backwards())
    all_records = subclasses(Photos, [name for name in COMMON_NAMES if name != "store"])
    all_samplers = subclasses(Backwards, [name for name in SAMPLER_NAMES if name != "indices"])
    for records, sampler in zip(all_records, all_samplers, strict=True):
        assert two_epochs(datasets.ImageRecords(records(), CROP), sampler=sampler()) == expected


COPIES = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
# For each attribute that changes the samples, its new value from the old.
CHANGES = {
    "transform": lambda old: CenterCrop(4) if isinstance(old, CenterCrop) else keys_of,
    "label_offset": lambda old: 1,
    "prompt_prefix": lambda old: "a photo of ",
}


@pytest.mark.parametrize("name", DATASETS)
def test_changing_a_copy_of_a_dataset_leaves_the_original_alone(folder, name):
    arguments, options = DATASETS[name](folder)
    original = getattr(datasets, name)(*arguments, **options)
    expected = two_epochs(original)
    changes = {key: change for key, change in CHANGES.items() if hasattr(original, key)}
    if name in ("ImageFolder", "ImageTable", "ParquetImages"):
        changes["targets"] = lambda old: 1 - old
    for make_copy in COPIES:
        assert two_epochs(make_copy(original)) == expected
        for key, change in changes.items():
            changed = make_copy(original)
            setattr(changed, key, change(getattr(changed, key)))
            assert two_epochs(changed)[0] != expected[0], key
            assert two_epochs(original) == expected, key


@pytest.mark.parametrize("name", SAMPLERS)
def test_changing_a_copy_of_a_sampler_leaves_the_original_alone(name):
    original = getattr(samplers, name)(*SAMPLERS[name], **SAMPLER_OPTIONS.get(name, {}))
    data = {"a": Numbers(9), "b": Numbers(20, first=100)} if name == "Mixture" else InFiles(40)
    expected = two_epochs(data, sampler=original)
    for make_copy in COPIES:
        changed = make_copy(original)
        assert two_epochs(data, sampler=changed) == expected
        for key in vars(changed):
            setattr(changed, key, None)
        assert two_epochs(data, sampler=original) == expected


def test_a_copy_with_other_targets_has_its_own(folder):
    clean = datasets.ImageFolder(folder)
    noisy = copy.copy(clean)
    noisy.targets = 1 - clean.targets
    assert [label for _, label in noisy] == [1] * 6 + [0] * 6
    assert [label for _, label in clean] == clean.targets.tolist() == [0] * 6 + [1] * 6


def test_a_helper_named_load_is_not_taken_for_ours(folder):
    class Described(datasets.ImageFolder):
        def load(self, index):
            return {"path": self.sample_path(index), "index": index}

        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image.shape, label, self.load(index)["index"]

    assert Described(folder, CROP)[7] == ((3, 8, 8), 1, 7)


def test_a_root_that_is_set_before_init_is_replaced(folder):
    class Split(datasets.ImageFolder):
        def __init__(self, root):
            self.root = Path(root)
            super().__init__(self.root / "photos")

    data = Split(folder.parent)
    assert data.root == str(folder)
    assert data[0][1] == 0


def test_targets_that_a_subclass_declares_on_its_class_are_still_the_labels(folder):
    class Flipped(datasets.ImageFolder):
        targets = None

        def __init__(self, root):
            super().__init__(root)
            self.targets = 1 - self.targets

    assert Flipped(folder)[0][1] == 1


def test_a_subclass_may_compute_targets_for_samplers(folder):
    class Coarse(datasets.ImageFolder):
        @property
        def targets(self):
            return np.zeros_like(super().targets)

    data = Coarse(folder)
    assert data.targets.tolist() == [0] * 12
    assert data[11][1] == 1


def test_a_subclass_may_shorten_the_dataset(folder):
    class FirstFour(datasets.ImageFolder):
        def __len__(self):
            return 4

    data = FirstFour(folder, CROP)
    assert [label for _, label in data] == [0] * 4
    assert data[-1][1] == 0
    assert len(data.image_sizes) == 4
