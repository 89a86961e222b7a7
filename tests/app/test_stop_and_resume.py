import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch

from lit_prefetch._lightning import stopping
from tests.app.jobs import FOLDER, PHOTOS, QUIET, TWO_RANKS, checkpoint_in, signal_at, weights_in
from tests.helpers import run, write_folder
from tests.selection import extra

pytestmark = pytest.mark.slow

# Five steps an epoch, and two of validation.
JOB = [*FOLDER, "data.batch_size=2", "data.eval_batch_size=1", "trainer.max_epochs=2"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_in(first), weights_in(second), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("number", "hook", "call", "steps"),
    [
        (signal.SIGTERM, "on_train_batch_start", 3, 3),
        extra(signal.SIGINT, "on_before_optimizer_step", 7, 7),
        (signal.SIGINT, "on_fit_start", 1, 1),
        (signal.SIGTERM, "on_validation_batch_start", 1, 5),
        extra(signal.SIGTERM, "on_train_epoch_end", 1, 5),
        (signal.SIGTERM, "on_train_batch_start", 10, 10),
    ],
)
def test_a_signal_saves_the_steps_so_far_and_last_goes_on_to_the_same_weights(cli, number, hook, call, steps):
    output, status = cli(*JOB, signal_at(number, hook, call))
    assert status == 128 + number
    assert torch.load(checkpoint_in(output))["global_step"] == steps
    resumed, status = cli(*JOB, "ckpt_path=last")
    assert status is None
    assert_same_weights(resumed, cli(*JOB)[0])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_job_that_is_stopped_twice_while_it_accumulates(cli):
    job = [*JOB, "trainer.accumulate_grad_batches=2", "data.augment.policy=trivial"]
    assert cli(*job, signal_at(signal.SIGTERM))[1] == 143
    assert cli(*job, signal_at(signal.SIGINT, call=4), "ckpt_path=last")[1] == 130
    assert_same_weights(cli(*job, "ckpt_path=last")[0], cli(*job)[0])


def test_an_error_that_follows_the_signal_still_saves(cli):
    output, status = cli(*JOB, signal_at(signal.SIGTERM, target="rank_and_fail"))
    assert status == 143
    assert "a worker has died" in output
    assert torch.load(checkpoint_in(output))["global_step"] == 2
    assert_same_weights(cli(*JOB, "ckpt_path=last")[0], cli(*JOB)[0])


@pytest.mark.parametrize(("echo_seconds", "saves"), [(-1, False), (60, True)])
def test_a_second_ctrl_c_stops_at_once_unless_it_is_an_echo(cli, monkeypatch, echo_seconds, saves):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", echo_seconds)
    one = signal_at(signal.SIGINT).partition("=")[2][1:-1]
    assert cli(*JOB, f"+trainer.callbacks=[{one},{one}]")[1]
    assert bool(list(Path("outputs").rglob("*.ckpt"))) == saves


def test_without_checkpointing_a_stopped_fit_says_so(cli):
    output, status = cli(*JOB, "trainer.enable_checkpointing=false", signal_at(signal.SIGTERM))
    assert status == 143
    assert "no checkpoint, as" in output


@pytest.mark.parametrize(("mode", "hook"), [("validate", "validation"), ("predict", "predict")])
def test_a_stopped_evaluation_fails_and_writes_nothing(cli, mode, hook):
    cli(*FOLDER)
    assert cli(mode, *FOLDER, "ckpt_path=last", signal_at(signal.SIGTERM, f"on_{hook}_batch_start", 1))[1] == 143
    assert [*Path().glob("predictions.*"), *Path().rglob("class_accuracy.csv")] == []


def test_ranks_stop_together_whichever_process_gets_the_signal(cli):
    job = [*JOB, *TWO_RANKS, "trainer.max_epochs=5"]
    assert cli(*job, signal_at(signal.SIGINT, call=1, target="parent"))[1] == 130
    assert cli(*job, signal_at(signal.SIGTERM, "on_validation_batch_start", 1, rank=1), "ckpt_path=last")[1] == 143

    # As Ctrl-C in a terminal: to both ranks and their workers.
    workers = ["data.worker_type=process", "data.num_workers=1", "+data.multiprocessing_context=fork"]
    ddp = [*job, *workers, "trainer.strategy=ddp", signal_at(signal.SIGINT, call=2, target="group"), "ckpt_path=last"]
    stopped = run("-m", "lit_prefetch", *ddp, check=False, start_new_session=True)
    assert stopped.returncode == 130, stopped.stderr

    output, _ = cli(*job, "ckpt_path=last")
    assert f"last is {checkpoint_in(stopped.stdout)}" in output
    assert_same_weights(output, cli(*job)[0])


def test_last_trains_only_the_epochs_that_are_left(cli):
    job = [
        *FOLDER,
        "+trainer.logger={_target_:lightning.pytorch.loggers.CSVLogger,save_dir:${hydra:runtime.output_dir}}",
    ]
    first = checkpoint_in(cli(*job, "trainer.max_epochs=2")[0])
    output, _ = cli(*job, "trainer.max_epochs=3", "data.num_workers=1", "ckpt_path=last")
    assert f"ckpt_path=last is {first}" in output
    (metrics,) = Path(checkpoint_in(output)).parent.parent.glob("metrics.csv")
    assert {line.split(",")[0] for line in metrics.read_text().splitlines()[1:]} - {""} == {"2"}
    assert Path(first).exists()


def test_last_takes_its_own_jobs_checkpoint_and_never_guesses(cli):
    write_folder(Path("others"))
    narrow = checkpoint_in(cli(*FOLDER, "model.width=4")[0])
    cli(*FOLDER, "data.root=others")
    assert f"last is {narrow}" in cli(*FOLDER, "data.root=./photos/", "ckpt_path=last")[0]
    assert "also set data.batch_size" in cli(*PHOTOS, *QUIET, "trainer.max_epochs=1", "ckpt_path=last")[0]
    assert "differs in data.root, model.lr" in cli(*FOLDER, "model.lr=0.5", "ckpt_path=last")[1]
    wide = checkpoint_in(cli(*FOLDER, "model.width=8")[0])
    assert "several jobs, which differ in model.width" in cli(*FOLDER, "ckpt_path=last")[1]
    assert f"last is {narrow}" in cli(*FOLDER, "model.width=4", "ckpt_path=last")[0]
    assert f"last is {wide}" in cli("validate", *PHOTOS, "ckpt_path=last")[0]


def test_only_a_fit_skips_a_last_file_that_is_cut_short(cli):
    whole = Path(checkpoint_in(cli(*FOLDER)[0]))
    cut = whole.with_name("cut.ckpt")
    cut.write_bytes(whole.read_bytes()[:1000])
    os.utime(cut, (time.time() + 9,) * 2)
    assert "cut short" in cli("validate", *FOLDER, "ckpt_path=last")[1]
    output, _ = cli(*FOLDER, "ckpt_path=last")
    assert "skips a file" in output
    assert f"last is {whole}" in output


@pytest.mark.parametrize(
    "place",
    [
        "hydra.run.dir=runs/pets",
        "trainer.default_root_dir=runs/pets",
        "trainer.default_root_dir=memory://{name}/pets",
        "+trainer.callbacks=[{{_target_:lightning.pytorch.callbacks.ModelCheckpoint,dirpath:saved,save_last:true}}]",
    ],
)
def test_with_a_folder_of_its_own_one_command_starts_and_resumes_a_job(cli, tmp_path, place):
    job = [*FOLDER, place.format(name=tmp_path.name), "ckpt_path=last", "+trainer.logger=false"]
    assert "starts from the beginning" in cli(*job)[0]
    output, status = cli(*job, "trainer.max_epochs=2")
    assert status is None
    assert "ckpt_path=last is" in output


@pytest.mark.parametrize("mode", ["fit", "predict"])
def test_last_without_a_checkpoint_is_an_error(cli, mode):
    assert "ckpt_path=last finds no checkpoint in" in cli(mode, *FOLDER, "ckpt_path=last")[1]


def resumed_jobs(output):
    """The folder of the checkpoint that each job of a sweep took."""
    return re.findall(r"(?:last is|goes on from) .*?sweeps/\d+/(\w+/\d)/", output)


def sweep_of(name, *overrides):
    return ["--multirun", *FOLDER, f"hydra.sweep.dir=sweeps/${{now:%Y}}/{name}", *overrides]


@pytest.mark.parametrize(
    "varied",
    [
        "trainer.accumulate_grad_batches=1,4",
        "data.num_workers=0,1",
        extra("model.lr=0.01,0.1"),
        extra("model.width=4,8"),
    ],
)
def test_any_key_that_a_sweep_varies_tells_its_jobs_apart(cli, varied):
    cli(*sweep_of("first", varied))
    output, status = cli(*sweep_of("second", varied, "trainer.max_epochs=2", "ckpt_path=last"))
    assert status is None
    assert resumed_jobs(output) == ["first/0", "first/1"]
    assert resumed_jobs(cli("validate", *sweep_of("scores", varied, "ckpt_path=last"))[0]) == ["second/0", "second/1"]
    alone = [*FOLDER, "hydra.sweep.dir=sweeps/${now:%Y}", varied.partition(",")[0], "ckpt_path=last"]
    assert resumed_jobs(cli(*alone)[0]) == ["second/0"]


def test_a_job_that_its_sweep_had_not_reached_starts_from_the_beginning(cli):
    cli(*sweep_of("first", "trainer.accumulate_grad_batches=1,2"))
    output, status = cli(*sweep_of("second", "trainer.accumulate_grad_batches=1,2,4", "ckpt_path=last"))
    assert status is None
    assert resumed_jobs(output) == ["first/0", "first/1"]
    assert output.count("starts from the beginning") == 1


def test_a_requeued_job_goes_on_from_its_own_checkpoint(cli, monkeypatch):
    def as_job(number, restarts, *more):
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        return cli(*JOB, signal_at(signal.SIGTERM, call=7), *more)

    own = checkpoint_in(as_job(11, 0)[0])
    assert "goes on from" not in as_job(11, 0, "trainer.accumulate_grad_batches=2")[0]
    assert "goes on from" not in as_job(12, 1)[0]
    output, status = as_job(11, 1)
    assert status is None
    assert f"goes on from {own}" in output
    assert_same_weights(output, cli(*JOB)[0])


def test_a_requeued_sweep_goes_on_in_each_job(cli, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "11")
    cli(*sweep_of("first", "trainer.accumulate_grad_batches=1,4"))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert resumed_jobs(cli(*sweep_of("second", "trainer.accumulate_grad_batches=1,4"))[0]) == ["first/0", "first/1"]


def test_a_new_learning_rate_on_resume_gets_a_warning(cli):
    checkpoint = checkpoint_in(cli(*FOLDER)[0])
    assert "model.lr stays 0.01" in cli(*FOLDER, "model.lr=0.5", f"ckpt_path={checkpoint}")[0]
