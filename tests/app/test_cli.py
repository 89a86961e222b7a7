import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from PIL import Image

from lit_prefetch import __version__
from tests.app.jobs import FOLDER, TINY, checkpoint_in
from tests.datasets.formats import frame, write_parquet, write_tars
from tests.helpers import ROOT, write_folder
from tests.images.stand_ins import WithoutKernels, using

pytestmark = pytest.mark.slow

RECORDS = ["data.train_files=records", "data.val_files=records", *TINY]


def options_of(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


@pytest.mark.parametrize("data", [name for name in options_of("data") if name != "token_files"])
def test_every_image_data_option_trains_and_validates(cli, folder, data):
    if data.startswith("dali"):
        pytest.importorskip("nvidia.dali")
    needs = {
        "demo": [*TINY, "trainer.limit_train_batches=2", "trainer.limit_val_batches=2"],
        "image_folder": FOLDER[1:],
        "index_file": ["data.path=index.txt", "data.val_path=index.txt", *TINY],
    }
    if data in ("tar", "parquet"):
        shards = f"{write_tars(folder)}/train-{{000..002}}.tar" if data == "tar" else write_parquet(folder)
        needs[data] = [f"data.train_files={shards}", f"data.val_files={shards}", *TINY]
    elif data == "table":
        frame(folder).to_csv("photos/labels.csv")
        needs[data] = ["data.table=photos/labels.csv", "data.path=file", "data.label=animal", *TINY]
    output, status = cli(f"data={data}", *needs.get(data, RECORDS))
    assert status is None and "val_top1" in output and "val_top5" in output
    assert "omegaconf" not in repr(torch.load(checkpoint_in(output), weights_only=True)).lower()


@pytest.mark.parametrize("sampler", options_of("sampler"))
def test_every_sampler_option_trains(cli, folder, sampler):
    mixed = ["data=index_file", *TINY, "+data.sources={a:index.txt,b:index.txt}", "+sampler.weights={a:3,b:1}"]
    mixed.append("+sampler.samplers.a._target_=torch.utils.data.RandomSampler")
    data = mixed if sampler == "mixture" else FOLDER
    if sampler == "row_groups":
        data = ["data=parquet", f"data.train_files={write_parquet(folder)}", *TINY]
    elif sampler == "length_buckets":
        data = [*FOLDER, "data.val_fraction=0", f"sampler.lengths={[1000] * 12}"]
    output, status = cli(f"sampler={sampler}", *data)
    assert status is None and "train_loss" in output


def test_token_files_train_a_users_model_and_the_demo_model_says_so(cli):
    np.arange(400, dtype=np.uint32).tofile("tokens.bin")
    files = ["data.train_files=tokens.bin", "data.val_files=tokens.bin"]
    tokens = ["data=token_files", *files, "data.length=3", "data.dtype=uint32"]
    output, status = cli(*tokens, "model._target_=tests.helpers.Recorder")
    assert status is None and "val:" in output
    assert "set model._target_" in str(cli(*tokens)[1])


def test_a_token_budget_with_padding_from_a_config():
    overrides = [
        "sampler=length_buckets",
        "sampler.max_tokens=40",
        "+data.collate_fn={_target_:lit_prefetch.pad_collate,_partial_:true,padding_value:-1}",
        "data.eval_batch_sampler=${sampler}",
    ]
    for split in ("train", "val"):
        overrides += [f"data.{split}._target_=tests.helpers.Texts", f"+data.{split}.lengths=[20,19,30]"]
    with initialize_config_module("lit_prefetch.conf", version_base="1.3"):
        data = instantiate(compose("config", overrides).data)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        assert sorted((batch.shape, batch.min()) for batch in loader) == [((1, 30), 3), ((2, 20), -1)]


def test_a_table_with_unlabelled_rows_trains_on_the_others_and_takes_limits(cli, folder):
    frame(folder).assign(animal=[0, 1, -1] * 4).to_csv("photos/labels.csv")
    table = ["data=table", "data.table=photos/labels.csv", "data.path=file", "data.label=animal", *TINY]
    output, status = cli(*table)
    assert status is None and "val_top1" in output
    assert "raise max_line" in str(cli(*table, "+data.max_line=10")[1])


@pytest.mark.parametrize("group", ["trainer", "model"])
def test_every_trainer_and_model_option_builds(group):
    with initialize_config_module("lit_prefetch.conf", version_base="1.3"):
        for option in options_of(group):
            config = compose("config", [f"{group}={option}", "trainer.default_root_dir=.", "model.num_classes=3"])
            if option == "timm":
                config.model.pretrained = False
            assert type(instantiate(config[group])).__name__ == config[group]._target_.rpartition(".")[2]


def test_a_users_module_dataset_and_sampler(cli):
    output, status = cli(
        "model._target_=tests.helpers.Recorder",
        "+model.dropout=0.1",
        "data.train._target_=tests.helpers.Numbers",
        "+data.train.size=12",
        "sampler._target_=torch.utils.data.RandomSampler",
        "+sampler.num_samples=8",
        *TINY,
    )
    assert status is None and "step=2" in checkpoint_in(output)


@pytest.mark.parametrize("data", ["demo", "image_folder", "table", "tar", "parquet", "index_file", "tfrecord"])
def test_a_users_own_dataset_gets_the_cache(data):
    own = ["data.train._target_=tests.helpers.Numbers", "+data.train.size=12"]
    with initialize_config_module("lit_prefetch.conf", version_base="1.3"):
        config = compose("config", [f"data={data}", "data.cache=10MB", *own])
    assert instantiate(config.data)._prefetch_cache.budget == 10_000_000


@pytest.mark.parametrize("with_val", [True, False])
def test_train_and_val_folders_or_a_fraction(tmp_path, with_val):
    write_folder(tmp_path / "root/train")
    if with_val:
        write_folder(tmp_path / "root/val", ["dog"], 2)
    with initialize_config_module("lit_prefetch.conf", version_base="1.3"):
        data = instantiate(compose("config", ["data=image_folder", "data.root=root", "data.val_fraction=0.34"]).data)
    assert [label for _, label in data.val] == ([1, 1] if with_val else [0, 0, 1, 1])
    assert with_val or sorted([*data.train.indices, *data.val.indices]) == list(range(12))
    assert data.train_dataloader().worker_type == "thread"


def test_modes_from_a_checkpoint(cli):
    shutil.copy(checkpoint_in(cli(*FOLDER)[0]), "model.ckpt")
    write_folder(Path("others"), each=2)
    for mode, expected in (("validate", "val_top1"), ("test", "test_top1"), ("predict", "predictions.pt")):
        data = ["data.root=others"] if mode == "test" else []
        output, status = cli(*FOLDER, *data, f"mode={mode}", "ckpt_path=model.ckpt")
        assert status is None and expected in output
    saved = torch.load("predictions.pt")
    assert saved["indices"] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]] and saved["predictions"][0].shape == (4,)
    assert "epoch=1-step=6" in cli(*FOLDER, "ckpt_path=model.ckpt", "trainer.max_epochs=2")[0]


def test_the_printed_checkpoint_resumes_and_predicts_a_flat_folder(cli):
    checkpoint = f"ckpt_path={checkpoint_in(cli(*FOLDER)[0])}"
    assert "epoch=1-step=6" in cli(*FOLDER, checkpoint, "trainer.max_epochs=2")[0]
    assert cli("predict", *FOLDER, "data.root=photos/dog", checkpoint)[1] is None
    with open("predictions.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == [str(Path(f"photos/dog/{n}.jpg").absolute()) for n in range(6)]
    assert all(row["class"] in ("cat", "dog") and 0.5 <= float(row["score"]) <= 1 for row in rows)


def test_labels_may_be_names_and_stay_text_in_the_csv(cli):
    Path("named.txt").write_text("".join(f"photos/cat/{n}.jpg,{'=+'[n % 2]}1+1\n" for n in range(6)))
    named = ["data=index_file", "data.path=named.txt", "data.val_path=named.txt", "data.fields=[img_path,label]", *TINY]
    assert cli("predict", *named, f"ckpt_path={checkpoint_in(cli(*named)[0])}")[1] is None
    assert {line.split(",")[1] for line in Path("predictions.csv").read_text().splitlines()[1:]} <= {"'=1+1", "'+1+1"}
    assert set(torch.load("predictions.pt")["classes"]) <= {"=1+1", "+1+1"}


def test_help_version_and_a_key_that_is_read_by_interpolation(cli):
    output, _ = cli("--help")
    assert output.startswith("lit-prefetch trains") and all(word in output[:2500] for word in ("profile", "val_table"))
    assert cli("--version") == (f"lit-prefetch {__version__}\n", None)
    assert cli("preview", *FOLDER, "+size=8", "data.image_size=${size}")[1] is None


def test_mode_index(cli, folder):
    output, status = cli("index", "data=tar", f"data.train_files={write_tars(folder)}")
    assert status is None and output.count("Wrote") == len(list(Path("shards").glob("*.lpidx"))) == 3


def test_profile_check_and_preview(cli):
    output, _ = cli(*FOLDER, "mode=profile", "profile.seconds=0.05", "profile.workers=[0,1]")
    assert all(word in output for word in ("Profiling", "inline", "process", "read", "decode", "resize", "collate"))
    assert cli(*FOLDER, *re.search(r"Best: (.*)", output)[1].split())[1] is None
    assert cli(*FOLDER, "mode=preview")[1] is None and Image.open("preview.png").size == (200, 232)
    assert cli(*FOLDER, "mode=check")[1] is None
    Path("photos/dog/3.jpg").write_bytes(b"")
    output, status = cli(*FOLDER, "mode=check")
    assert status == 1 and "dog/3.jpg is empty" in output and "Bad samples: 1" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.batch=3"], "data.batch"),
        (["batch_size=8"], "did you mean data.batch_size"),
        (["+batch_size=8"], "did you mean data.batch_size"),
        (["epochs=3"], "trainer.max_epochs"),
        (["data=demo", "data.root=photos"], "needs data=image_folder"),
        (["+data.shuffle=true"], "PrefetchDataModule has no argument 'shuffle'; training is shuffled"),
        (["mode=index"], "needs no index"),
        (["data=tfrecord", *RECORDS, "model.num_classes=3"], "outside the range of model.num_classes=3"),
        (["data=nothing"], "image_folder"),
        (["data.batch_size=0"], "batch_size must be"),
        (["data.num_workers=lots"], "num_workers"),
        (["+data.typo=1"], "typo"),
        (["+trainer.typo=1"], "typo"),
        (["trainer.max_epochs=x"], "max_epochs"),
        (["model._target_=no.Such"], "no.Such"),
        (["mode=train"], "fit, validate"),
        (["mode=test"], "ckpt_path"),
        (["fit", "predict"], "give one mode"),
        (["mode=check", "check.mode=preview"], "check.mode must be"),
        (["data=demo", "data.train=photos"], "data.train is for your own dataset"),
        (["data.preprocess.crop_mode=fit"], "center, squash, border"),
        (["flip=0"], "did you mean data.augment.flip"),
        (["data.augment.flip=2"], "data.augment.flip must be a number from 0 to 1"),
        (["data.augment.policy=best"], "rand, trivial, auto"),
        (["+data.augment.blur=1"], "data.augment has the keys flip"),
        (["data.preprocess.crop_pct=2"], "data.preprocess.crop_pct must be"),
        (["data.augment.flip=0", "data.train._target_=tests.helpers.Numbers"], "give your own dataset a transform"),
        (["data=dali_tfrecord", "data.augment.policy=rand"], "DALI runs no"),
        (["model.name=resnet18"], "needs model=timm"),
        (["model=timm", "model.name=resnett18"], "did you mean resnet18"),
        (["model=timm", "model.name=local-dir:gone"], "cannot load model.name=local-dir:gone"),
        (["model=timm", "model.pretrained=false", "model.mixup=-1"], "model.mixup must be"),
        (["ckpt_path=gone.ckpt"], "gone.ckpt"),
        (["ckpt_path=index.txt"], "index.txt"),
        (["sampler=mixture"], "weights"),
        (["sampler=identity", "data.batch_size=6"], "multiple"),
        (["data=image_folder"], "data.root=FOLDER"),
        (["data=image_folder", "data.root=gone"], "no folder"),
        (["data=image_folder", "data.root=photos/cat"], "no labels"),
        (["data=tfrecord", "data.train_files=index.*"], "no TFRecord"),
        (["data=tfrecord", *RECORDS, "data.label_key=y"], "image/class/label"),
        (["--multirun", "trainer=ddp", *FOLDER, "seed=1,2"], "ddp_spawn"),
    ],
)
def test_a_mistake_gets_a_short_message(cli, arguments, message):
    output, status = (
        cli("data=image_folder", "data.root=photos", *arguments) if "data=" not in str(arguments) else cli(*arguments)
    )
    assert status and message in f"{output}{status}" and "Traceback" not in output


def test_an_error_in_a_users_code_keeps_its_traceback(cli):
    output, status = cli(*FOLDER, "model._target_=tests.helpers.Recorder")
    assert status and "in validation_step" in output


@pytest.mark.parametrize("data", ["tfrecord", "dali_tfrecord"])
def test_tf_benchmarks_trains_to_near_perfect_accuracy(cli, real_data, data):
    if data.startswith("dali"):
        pytest.importorskip("nvidia.dali")
    shards = real_data / "tfrecord/tf_benchmarks"
    files = [f"data.train_files={shards}/train-*", f"data.val_files={shards}/validation-*"]
    output, _ = cli(f"data={data}", *files, "data.image_size=32", "trainer.enable_progress_bar=false")
    assert float(re.search(r"val_top1: (.*)", output)[1]) > 0.98


def test_data_decode_gpu_trains_the_same_weights(cli):
    pytest.importorskip("triton")
    job = [*FOLDER, "seed=1"]
    before, _ = cli(*job)
    with using(WithoutKernels()):
        output, status = cli(*job, "data.decode=gpu")
    first, second = (torch.load(checkpoint_in(text), weights_only=False)["state_dict"] for text in (before, output))
    assert not status
    assert "Images decoded on the GPU" in output
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert "decode must be 'cpu' or 'gpu'" in str(cli(*job, "data.decode=cuda"))
