"""Lightning's own callbacks, schedulers and hooks, across a stop."""

import shutil
import signal

import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback
from tests.helpers import Numbers, Recorder, trainer
from tests.lightning.preemption import CALLBACKS, LOADERS, SCHEDULERS, Failed, Job, Killed, Model, Stop, outcome
from tests.lightning.test_exact_resume import SaveAfterSteps, fit, shuffled, warnings_of

pytestmark = pytest.mark.filterwarnings("error:.*could not be restored")

TERM = signal.SIGTERM
# In the first epoch, inside a validation, twice in a row, on an epoch's last batch, and from an epoch's checkpoint.
STOPS = [
    Stop(TERM, "on_before_backward", 2),
    Stop(Failed, "on_validation_batch_end"),
    Stop(TERM, "on_validation_batch_start"),
    Stop(TERM, "on_train_batch_start", 1),
    Stop(Failed, "on_train_batch_start", 1),
    Stop(TERM, "on_train_batch_end", 4),
    Stop(Killed, "on_train_batch_start", 1),
    Stop(TERM, "on_train_batch_start", 2),
    Stop(Killed, "on_train_end"),
]


def assert_resumes(job, stops=STOPS):
    assert job.result(stops) == job.result()


@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_scheduler(name):
    assert_resumes(Job(scheduler=name))


@pytest.mark.parametrize("name", CALLBACKS)
def test_each_callback(name):
    assert_resumes(Job(scheduler="each epoch", callbacks=name, batch_norm=True))


@pytest.mark.parametrize("name", [*LOADERS, "workers", "persistent workers"])
def test_hooks_that_set_up_the_epoch(name):
    assert_resumes(Job(name, has_hooks=True))


def test_such_hooks_with_the_workers_of_a_stateful_loader():
    with pytest.warns(UserWarning, match="its own state_dict leaves out"):
        assert_resumes(Job("stateful with workers", has_hooks=True))


def test_an_unbroken_run_with_all_of_it_equals_stock():
    job = Job("scaled", "plateau on a metric", "fine-tuning", "validation amid accumulation", "each step", True, True)
    assert job.result() == job.result(ours=False)


def test_the_modules_hook_after_a_steps_checkpoint_is_not_lost():
    assert_resumes(Job(saver="each step", has_hooks=True), [Stop(Killed, "on_train_batch_start", 3)] * 4)


def test_a_validation_amid_accumulation_counts_once():
    job = Job(callbacks="early stopping", options="validation amid accumulation", saver="each validation")
    assert_resumes(job._replace(batch_norm=True), [Stop(Killed, "on_train_batch_start", 4)])


class Plateau(Recorder):
    def __init__(self):
        super().__init__()
        self.rates = []

    def on_train_epoch_start(self):
        self.rates.append(self.optimizers().param_groups[0]["lr"])

    def validation_step(self, batch):
        self.log("val", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val"}}


def test_a_plateau_scheduler_after_each_epochs_checkpoint():
    rates, path = [], None
    for epochs in range(1, 6):
        model, saver = Plateau(), stock.ModelCheckpoint(".")
        runner = trainer(max_epochs=epochs, enable_checkpointing=True, callbacks=[PrefetchCallback(resume=True), saver])
        runner.fit(model, DataLoader(Numbers(4), 2), DataLoader(Numbers(2)), ckpt_path=path)
        rates, path = rates + model.rates, saver.best_model_path
    assert rates == [1, 1, 0.5, 0.25, 0.125]


def logged_by(job, stops):
    rows = {}

    class Rows(CSVLogger):
        def log_metrics(self, metrics, step):
            for name, value in metrics.items():
                if not name.startswith("prefetch/"):
                    rows[step, name] = value

    job.result(stops, logger=Rows("."), log_every_n_steps=1, callbacks=[stock.LearningRateMonitor("step")])
    return rows


def test_loggers_get_the_unbroken_runs_values_at_its_steps():
    job = Job(scheduler="plateau on a metric", saver="each validation")
    assert logged_by(job, STOPS) == logged_by(job, [])


WATCHERS = {
    "DeviceStatsMonitor": lambda: stock.DeviceStatsMonitor(cpu_stats=True),
    "RichModelSummary": stock.RichModelSummary,
    "RichProgressBar": stock.RichProgressBar,
    "SpikeDetection": lambda: stock.SpikeDetection(atol=1e9),
    "ThroughputMonitor": lambda: stock.ThroughputMonitor(len),
}


@pytest.mark.parametrize("name", WATCHERS)
def test_callbacks_that_only_watch(name):
    if name.startswith("Rich"):
        pytest.importorskip("rich")
    options = {"logger": CSVLogger("."), "enable_model_summary": True, "log_every_n_steps": 2}
    options["enable_progress_bar"] = name == "RichProgressBar"
    job = Job()
    with pytest.raises(SystemExit):
        job.fit("job", Stop(TERM, "on_train_batch_start", 7), callbacks=[WATCHERS[name]()], **options)
    assert outcome(job.fit("job", callbacks=[WATCHERS[name]()], **options)) == job.result()


def test_manual_optimization_with_a_scheduler_that_a_hook_steps():
    class Manual(Recorder):
        def __init__(self):
            super().__init__(0.5)
            self.automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch, "train"))
            self.optimizers().step()

        def on_train_epoch_start(self):
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)]

    def train(checkpoint=None):
        torch.manual_seed(bool(checkpoint))
        model, callbacks = Manual(), [PrefetchCallback(resume=True), SaveAfterSteps(4)]
        trainer(callbacks=callbacks, max_epochs=3).fit(model, DataLoader(Numbers(12), 4, True), ckpt_path=checkpoint)
        return model.weights()

    unbroken = train()
    assert train("4.ckpt") == unbroken


def test_a_rate_that_the_resuming_script_sets_is_kept():
    def set_rate(runner, _):
        runner.optimizers[0].param_groups[0]["lr"] = 0.0

    before = fit(shuffled(), max_steps=2, save="stopped.ckpt")
    resumed = fit(shuffled(), "stopped.ckpt", callbacks=[stock.LambdaCallback(on_train_start=set_rate)])
    assert resumed.weights() == before.weights()


def test_a_run_that_stopped_early_goes_on_once_that_callback_is_removed(caplog):
    job = Job(callbacks="early stopping")
    assert job.result()["steps"] == 15
    assert outcome(job.fit("job"))["steps"] == 15
    assert "remove that callback" in caplog.text
    assert outcome(job._replace(callbacks="none").fit("job"))["steps"] == 20


def said_on_resume(job, stop, **options):
    shutil.rmtree("job", ignore_errors=True)
    make = options.pop("callbacks", list)
    with pytest.raises((SystemExit, Failed)):
        job.fit("job", stop, callbacks=make(), **options)
    (warning,) = warnings_of(lambda: job.fit("job", callbacks=make(), **options), "could not be restored")
    return warning


@pytest.mark.parametrize(
    ("loader", "finder"),
    [
        ("DataLoader", lambda: stock.LearningRateFinder(num_training_steps=25)),
        ("DataModule", lambda: stock.BatchSizeFinder(max_trials=1)),
    ],
)
def test_a_finder_does_not_search_again(monkeypatch, loader, finder):
    monkeypatch.setitem(CALLBACKS, "finder", lambda: [finder()])
    monkeypatch.setattr(Model, "lr", 0.05, raising=False)
    assert_resumes(Job(loader, callbacks="finder"), [Stop(TERM, "on_train_batch_start", 3)] * 2)


def test_pruning_is_named():
    def pruning():
        return [stock.ModelPruning("l1_unstructured", amount=0.3, parameter_names=["bias"])]

    assert "ModelPruning's masks" in said_on_resume(Job(), Stop(TERM, "on_train_batch_start", 7), callbacks=pruning)


def test_a_forward_pass_that_batch_norm_counts_twice_is_named():
    assert "batch norm's statistics" in said_on_resume(Job(batch_norm=True), Stop(Failed, "on_before_backward", 3))


def test_stale_gradients_in_the_last_epoch_of_stochastic_averaging_are_named():
    job = Job(callbacks="stochastic averaging", options="no validation", batch_norm=True)
    assert "StochasticWeightAveraging" in said_on_resume(job, Stop(TERM, "on_train_epoch_end", 4))


@pytest.mark.parametrize(("dropout", "is_cudnn", "said"), [(0.3, True, 1), (0.0, True, 0), (0.3, False, 0)])
def test_the_dropout_that_cudnn_keeps_is_named(monkeypatch, dropout, is_cudnn, said):
    def train(checkpoint=None):
        model = Recorder()
        model.recurrent = torch.nn.LSTM(3, 3, 2, dropout=dropout)
        callbacks = [PrefetchCallback(resume=True), SaveAfterSteps(1)]
        trainer(callbacks=callbacks).fit(model, DataLoader(Numbers(8), 4), ckpt_path=checkpoint)

    train()
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: is_cudnn)
    assert len(warnings_of(lambda: train("1.ckpt"), "cuDNN")) == said
