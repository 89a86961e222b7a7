import json
import sys
from pathlib import Path

import pytest
from lightning_utilities.core.imports import RequirementCache

from tests.helpers import ROOT, run, write_image_records
from tests.scripts import run_script

pytestmark = pytest.mark.slow

UNCHANGED = """
import sys, torch, {package} as pl
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
def fit(*data, checkpoint=None, **options):
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_progress_bar=False, **options)
    trainer.fit(Model(), *data, ckpt_path=checkpoint)
    return trainer
fit(torch.utils.data.DataLoader(torch.ones(4, 1)))
"""


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_environment_variable_attaches_the_callback(package):
    done = run_script("-c", UNCHANGED.format(package=package), env={"LIT_PREFETCH": "1"})
    assert "lit_prefetch: training was" in done.stdout


def test_without_it_nothing_is_imported_and_pytorch_lightning_has_both_classes():
    more = """
print(sorted(name for name in sys.modules if name.startswith("lit_prefetch")))
from lit_prefetch.pytorch_lightning import PrefetchCallback, PrefetchDataModule
def data():
    return PrefetchDataModule(torch.ones(8, 1), batch_size=2, num_workers=0, report=False)
fit(data(), max_steps=1, callbacks=[PrefetchCallback()]).save_checkpoint("one.ckpt")
fit(resumed := data(), checkpoint="one.ckpt")
print(resumed.stats["train"].steps, "lightning" in sys.modules)
"""
    lines = run("-c", UNCHANGED.format(package="pytorch_lightning") + more).stdout.splitlines()
    assert "['lit_prefetch', 'lit_prefetch._autoload']" in lines and lines[-1] == "3 False"


def test_lightning_cli_yaml(folder):
    def built(path, **arguments):
        return {"class_path": path, "init_args": arguments}

    images = built(
        "lit_prefetch.datasets.ImageFolder",
        root=str(folder),
        transform=built("lit_prefetch.images.CenterCrop", size=16),
    )
    config = {
        "model": built("lit_prefetch.app.model.ConvNet", num_classes=2),
        "data": built(
            "lit_prefetch.PrefetchDataModule",
            train=images,
            batch_size=4,
            sampler=built("lit_prefetch.samplers.MultiFold", num_folds=2),
            device_transform=built("lit_prefetch.images.Normalize"),
        ),
        "trainer": {
            "max_epochs": 1,
            "accelerator": "cpu",
            "callbacks": [built("lit_prefetch.PrefetchCallback", depth=2)],
        },
    }
    Path("config.yaml").write_text(json.dumps(config))
    done = run_script(
        "-c", "from lightning.pytorch.cli import LightningCLI; LightningCLI()", "fit", "--config", "config.yaml"
    )
    assert "lit_prefetch: training was" in done.stdout and list(
        Path().glob("lightning_logs/*/checkpoints/*step=6.ckpt")
    )


def test_torch_compile_and_16_bit_precision():
    code = """
import torch
from lit_prefetch import PrefetchDataModule
from tests.helpers import Numbers, Recorder, trainer
for precision in ("bf16-mixed", "16-true"):
    weights = []
    for wrap in (lambda model: model, lambda model: torch.compile(model, backend="aot_eager")):
        torch.manual_seed(0)
        model = Recorder()
        data = PrefetchDataModule(Numbers(12, True), batch_size=4, seed=0, worker_type="thread", device_transform=abs)
        trainer(precision=precision).fit(wrap(model), data)
        weights.append(model.layer.weight)
    torch.testing.assert_close(*weights)
    print("finite", weights[0].isfinite().all().item())
"""
    assert run_script("-c", code).stdout.count("finite True") == 2


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_every_example_runs(example):
    arguments = {
        "hydra_app.py": ["sampler=multi_fold"],
        "tfrecord_and_dali.py": [write_image_records("records", range(9))],
    }
    if "dali" in example:
        pytest.importorskip("nvidia.dali")
    if "hydra" in example and sys.version_info >= (3, 14) and not RequirementCache("hydra-core>=1.4"):
        pytest.skip("on this Python, Hydra 1.3 cannot start any app that does not work around it")
    done = run_script(ROOT / "examples" / example, *arguments.get(example, []))
    assert ("epoch 2: loss" if example == "plain_loop.py" else "lit_prefetch: training was") in done.stdout


def test_a_short_soak():
    done = run_script("-m", "benchmarks.soak", "--epochs", 20, "--stops", 0)
    assert "flat" in done.stdout and all(fault in done.stdout for fault in ("error", "kill", "sigint", "sigterm"))
