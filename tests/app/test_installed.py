"""The product as users get it: installed elsewhere, from a wheel or from git."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
import zlib

import pytest

from lit_prefetch import Loader
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import RandomResizedCrop
from tests.helpers import OFFLINE, ROOT, python_path, run, write_folder
from tests.selection import extra

pytestmark = pytest.mark.slow

PIXELS = """
import zlib, lit_prefetch
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import RandomResizedCrop
from lit_prefetch.images._backends.cpu import cpu_backend
data = ImageFolder("photos", RandomResizedCrop(24))
loader = lit_prefetch.Loader(data, 4, seed=0, num_workers=2, worker_type="process")
checksums = [zlib.crc32(images.numpy().tobytes()) for images, _ in loader]
print(checksums, lit_prefetch.__file__, cpu_backend().name, sep="\\n")
"""


@pytest.fixture
def source(tmp_path):
    for name in ("lit_prefetch", "conf"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("lacking", "expected_path"),
    [
        ("compiler", "without the native kernel"),
        extra("headers", r"^the native kernel \(.*\), without its JPEG decoder"),
    ],
    ids=["compiler", "headers"],
)
def test_without_the_means_to_build_the_kernel_the_pixels_are_the_same(
    tmp_path, source, folder, lacking, expected_path
):
    (tmp_path / "jpeglib.h").write_text("#error no such file")
    environment = {"CC": "/no/compiler"} if lacking == "compiler" else {"CFLAGS": f"-I{tmp_path}"}
    run("-m", "pip", "install", *OFFLINE, "--target", "site", source, env=environment)
    done = run("-c", PIXELS, env=python_path(tmp_path / "site"))
    pixels, home, path = done.stdout.splitlines()
    assert home.startswith(str(tmp_path / "site"))
    assert re.search(expected_path, path)
    assert done.stderr.count("libjpeg-dev") == 1
    batches = Loader(ImageFolder(folder, RandomResizedCrop(24)), 4, seed=0)
    assert pixels == str([zlib.crc32(images.numpy().tobytes()) for images, _ in batches])


@pytest.mark.parametrize(
    ("origin", "options"), [("wheel", []), extra("git", ["trainer=ddp", "--config-name", "config"])]
)
def test_an_installed_copy_trains_and_validates(tmp_path, source, origin, options):
    if origin == "wheel":
        run("-m", "pip", "wheel", *OFFLINE, "-w", "wheels", source)
        path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
        run("-m", "auditwheel", "repair", "-w", "dist", *(tmp_path / "wheels").glob("*.whl"), env=path)
        (target,) = (tmp_path / "dist").glob("*-cp310-abi3-manylinux*.whl")
        assert any(".libs/libjpeg" in name for name in zipfile.ZipFile(target).namelist())
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
        target = f"git+{source.as_uri()}"
    run("-m", "pip", "install", *OFFLINE, "--target", "site", target)
    shutil.rmtree(source)
    assert (tmp_path / "site/lit_prefetch/py.typed").exists()
    for split in ("train", "val"):
        write_folder(tmp_path / "photos" / split)
    arguments = ["data=image_folder", "data.root=photos", "trainer.max_epochs=1", *options]
    done = run("site/bin/lit-prefetch", *arguments, env=python_path(tmp_path / "site"))
    assert "val_top1" in done.stdout and "the native kernel (" in done.stdout.replace("without the native", "")
    (record,) = tmp_path.glob("outputs/*/*/.hydra/hydra.yaml")
    assert "lit_prefetch.conf" in record.read_text()
