"""The product as users get it: installed elsewhere, from a wheel or from git."""

import shutil
import subprocess

import pytest

from tests.helpers import ROOT, run, write_folder


@pytest.mark.parametrize(("origin", "options"), [("wheel", []), ("git", ["trainer=ddp", "--config-name", "config"])])
def test_an_installed_copy_trains_and_validates(tmp_path, origin, options):
    source = tmp_path / "source"
    for name in ("lit_prefetch", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run("-m", "pip", "wheel", "--no-deps", "-w", "wheels", source)
        (target,) = (tmp_path / "wheels").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
        target = f"git+{source.as_uri()}"
    run("-m", "pip", "install", "--no-deps", "--target", "site", target)
    shutil.rmtree(source)
    assert (tmp_path / "site/lit_prefetch/py.typed").exists()
    for split in ("train", "val"):
        write_folder(tmp_path / "photos" / split)
    arguments = ["data=image_folder", "data.root=photos", "trainer.max_epochs=1", *options]
    done = run("site/bin/lit-prefetch", *arguments, env={"PYTHONPATH": str(tmp_path / "site")})
    assert "val_top1" in done.stdout
    (record,) = tmp_path.glob("outputs/*/*/.hydra/hydra.yaml")
    assert "lit_prefetch.conf" in record.read_text()
