"""Each adapter recognises its library's real objects, and nothing that only looks like them."""

import numpy as np
import pytest
from omegaconf import OmegaConf

from lit_prefetch._adapters import libraries, torchvision_internals
from tests.helpers import run


class Resize:
    """A user's class with the name of a library's."""


def test_transforms_are_known_by_their_library_and_not_by_name_alone():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    assert torchvision_internals.transform_name(v2.Resize(8)) == "Resize"
    assert torchvision_internals.transform_name(Resize()) == ""


def test_albumentations_is_called_and_seeded_in_its_own_way():
    library = pytest.importorskip("albumentations")
    crop = library.Compose([library.RandomCrop(2, 2)])
    image = np.arange(900, dtype=np.float32).reshape(30, 30, 1)

    def corner(seed):
        libraries.albumentations_seeder(crop)(seed)
        return libraries.apply_albumentations(crop, image)[0, 0, 0]

    assert libraries.is_albumentations(crop)
    assert not libraries.is_albumentations(Resize())
    assert corner(1) == corner(1) != corner(2)


def test_a_web_loader_is_told_from_a_web_dataset():
    library = pytest.importorskip("webdataset")
    dataset = library.DataPipeline(library.SimpleShardList(["shard.tar"]))
    assert libraries.is_web_loader(library.WebLoader(dataset))
    assert not libraries.is_web_loader(dataset)


def test_lists_of_a_config_and_sparse_matrices():
    sparse = pytest.importorskip("scipy.sparse")
    assert libraries.is_config_list(OmegaConf.create([1]))
    assert not libraries.is_config_list(OmegaConf.create({"a": 1}))
    assert libraries.is_scipy_sparse(sparse.eye(2))
    assert not libraries.is_scipy_sparse(np.eye(2))


def test_parquet_without_hugging_faces_metadata_has_no_features():
    assert libraries.parquet_features(None) == libraries.parquet_features({b"pandas": b"{}"}) == {}


def test_a_library_that_was_never_imported_has_no_instances():
    assert not libraries.is_instance(Resize(), "no_such_library", "Resize")


@pytest.mark.slow
def test_no_adapter_imports_an_optional_library():
    code = """
import importlib, pkgutil, sys
import lit_prefetch._adapters as adapters
for module in pkgutil.iter_modules(adapters.__path__):
    importlib.import_module(f"{adapters.__name__}.{module.name}")
optional = "albumentations datasets hydra lightning monai nvidia.dali scipy timm torchdata torchvision webdataset"
print([name for name in optional.split() if name in sys.modules])
"""
    assert run("-c", code).stdout.strip() == "[]"
