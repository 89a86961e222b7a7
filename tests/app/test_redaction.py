import shutil
from pathlib import Path

import pytest

from tests.app.jobs import FOLDER, OWN_MODEL, TINY, checkpoint_in
from tests.datasets.formats import write_tars
from tests.storage.servers import FileServer

pytestmark = pytest.mark.slow

SECRET = "s3cr3t/Va+lue"
OPTION = f"+data.storage_options.secret={SECRET}"


def assert_hidden(result, secret="s3cr3t"):
    assert secret not in "".join(map(str, result))
    written = [path for folder in ("outputs", "multirun") for path in Path(folder).rglob("*")]
    for path in (*written, *Path().glob("predictions.*")):
        assert secret not in str(path)
        assert path.is_dir() or secret.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    "override",
    [
        OPTION,
        "+data.storage_options={client_kwargs:{headers:{Authorization:'Bearer s3cr3t'}},anon:false}",
        "+data.storage_options.secret=${oc.env:NO_SUCH_VARIABLE,s3cr3t}",
    ],
)
def test_storage_options_reach_no_file(cli, override):
    result = cli(*FOLDER, override)
    assert result[1] is None
    assert_hidden(result)
    assert "storage_options" in next(Path("outputs").rglob("overrides.yaml")).read_text()


def test_a_short_value_is_hidden_beside_its_key_and_other_text_stays(cli):
    output, _ = cli(*FOLDER, "+data.storage_options.secret=loss", "+data.storage_options.username=checkpoints")
    assert "train_loss" in output
    assert Path(checkpoint_in(output)).exists()
    cli(*FOLDER, "mode=check", "+data.storage_options={key: me, secret: loss}")
    assert [path for path in Path("outputs").rglob(".hydra/*") if "loss" in path.read_text()] == []


def test_signed_urls_reach_no_file_and_may_be_signed_again(cli, folder, tmp_path):
    write_tars(folder)
    with FileServer(tmp_path) as server:
        shard = f"{server.url}/shards/train-000.tar?Expires=1&X-Amz-Signature=s3cr3t"
        result = cli("data=tar", f"data.train_files={shard}", *TINY)
        assert_hidden(result)
        again = shard.replace("=1&", "=2&")
        assert "last is" in cli("data=tar", f"data.train_files={again}2", *TINY, "ckpt_path=last")[0]

        shutil.copy(checkpoint_in(result[0]), "model.ckpt")
        checkpoint = f"ckpt_path={server.url}/model.ckpt?sig=s3cr3t"
        result = cli("predict", "data=tar", f"data.val_files=['{shard}']", checkpoint)
        assert result[1] is None
        assert_hidden(result)
        assert_hidden(cli(*FOLDER, checkpoint.replace("model", "gone")))


@pytest.mark.parametrize("full_error", ["0", "1"])
def test_an_error_is_shown_without_the_value(cli, monkeypatch, full_error):
    monkeypatch.setenv("HYDRA_FULL_ERROR", full_error)
    result = cli(*FOLDER, OPTION, OWN_MODEL, "+model.fails_with=${data.storage_options.secret}")
    assert result[1] == 1
    assert "RuntimeError: failed with ..." in result[0]
    assert_hidden(result)


def test_a_value_from_a_file_or_the_environment_is_hidden_too(cli, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-of-the-environment")
    Path("conf/data").mkdir(parents=True)
    options = "storage_options:\n  key: s3cr3t-of-the-file\n  token: ${oc.env:TOKEN}"
    Path("conf/data/mine.yaml").write_text(f"defaults: [image_folder, _self_]\nroot: photos\n{options}")
    mine = ["--config-dir", "conf", "data=mine", *TINY, OWN_MODEL]
    assert_hidden(cli(*mine, "+model.fails_with=${data.storage_options.token}"))
    assert "${oc.env:TOKEN}" in next(Path("outputs").rglob("config.yaml")).read_text()
    assert_hidden(cli(*mine, "--cfg", "job", "--resolve"))
    assert_hidden(cli(*mine, "+model.fails_with=null", "+model.output=${data.storage_options.key}"))


@pytest.mark.parametrize(
    "arguments",
    [
        [OPTION, "--help"],
        [OPTION, "--cfg", "all"],
        [OPTION, "--info"],
        [OPTION, "--multirun", "seed=1,2", "hydra.sweep.subdir=${hydra.job.override_dirname}", "mode=check"],
        [OPTION, "data.batch_size=0"],
        [OPTION.removeprefix("+"), "--run"],
        ["+data.storage_options.secret=s3cr3t,s3cr3t2"],
        ["+data.storage_options.secret=a'(s3cr3t"],
        ["data.root=ftp://user:s3cr3t@127.0.0.1:port/photos"],
    ],
    ids=["help", "cfg", "info", "sweep", "mistake", "no plus", "comma", "grammar", "password"],
)
def test_hydras_own_output(cli, arguments):
    assert_hidden(cli(*FOLDER, *arguments))


def test_the_log_file_is_clean(cli):
    logs = f"+data.collate_fn={{_target_:logging.warning,msg:'got {SECRET}'}}"
    result = cli(*FOLDER, OPTION, logs, "mode=check")
    assert "got ..." in next(Path("outputs").rglob("*.log")).read_text()
    assert_hidden(result)
