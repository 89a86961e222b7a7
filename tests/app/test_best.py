import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.app.jobs import FOLDER, OWN_MODEL, PHOTOS, QUIET, TWO_RANKS, checkpoint_in, signal_at

pytestmark = pytest.mark.slow

# Three steps an epoch. The score is best after the second.
SCORED = [*FOLDER, "model._target_=tests.app.jobs.Scored", "+model.scores=[5,2,3,2]", "trainer.max_epochs=4"]


def best_in(output):
    return Path(re.search(r"Best checkpoint: (.*)", output)[1])


def files_beside(checkpoint):
    return sorted(path.name for path in Path(checkpoint).parent.iterdir())


@pytest.mark.parametrize("ranks", [[], [*TWO_RANKS, "data.batch_size=2"]], ids=["one rank", "two"])
def test_a_fit_keeps_its_best_checkpoint_beside_its_last(cli, ranks):
    fit, _ = cli(*SCORED, *ranks)
    assert files_beside(checkpoint_in(fit)) == ["best-epoch=1-step=6.ckpt", "epoch=3-step=12.ckpt"]
    assert torch.load(best_in(fit))["global_step"] == 6
    for name, path in (("best", best_in(fit)), ("last", checkpoint_in(fit))):
        assert f"ckpt_path={name} is {path}" in cli("validate", *SCORED, f"ckpt_path={name}")[0]


@pytest.mark.parametrize("step", [4, 8])
def test_a_resumed_fit_has_the_same_best_checkpoint(cli, step):
    stopped = checkpoint_in(cli(*SCORED, signal_at(signal.SIGTERM, call=step))[0])
    earlier = files_beside(stopped)
    resumed, _ = cli(*SCORED, "ckpt_path=last")
    assert files_beside(stopped) == earlier
    assert files_beside(checkpoint_in(resumed)) == ["best-epoch=1-step=6.ckpt", "epoch=3-step=12.ckpt"]
    shutil.rmtree(Path(stopped).parent)
    assert torch.load(best_in(resumed))["global_step"] == 6
    assert f"last is {checkpoint_in(resumed)}" in cli("validate", *SCORED, "ckpt_path=last")[0]


def test_the_user_chooses_the_score(cli):
    assert best_in(cli(*SCORED, "best.monitor=val_loss", "best.mode=max")[0]).name == "best-epoch=0-step=3.ckpt"
    assert "needs best.mode" in cli(*SCORED, "best.monitor=val_loss")[1]
    assert "the model logs val_loss" in cli(*SCORED, "best.monitor=f1", "best.mode=max")[1]


def test_best_is_that_of_the_users_own_checkpoint_callback(cli):
    own = "+trainer.callbacks=[{_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:val_loss,save_last:true}]"
    fit, _ = cli(*SCORED, own)
    assert files_beside(checkpoint_in(fit)) == ["epoch=1-step=6.ckpt", "last.ckpt"]
    assert f"best is {checkpoint_in(fit)}" in cli("validate", *SCORED, "ckpt_path=best")[0]


def test_without_validation_there_is_no_best_checkpoint(cli):
    cli(*FOLDER, OWN_MODEL, "data.val_fraction=0")
    assert "no best checkpoint" in cli("predict", *PHOTOS, *QUIET, OWN_MODEL, "ckpt_path=best")[1]


def test_a_fit_whose_checkpoints_hold_more_than_data_ends_well(cli):
    output, status = cli(*FOLDER, "model._target_=tests.app.jobs.WithAnObject")
    assert status is None
    assert len(files_beside(checkpoint_in(output))) == 2
