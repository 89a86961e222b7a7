"""A mixture whose weights change goes on from where each source was."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch.samplers import Mixture
from tests.helpers import Numbers, Recorder, flat, trainer

WEIGHTS = [{"web": 9, "art": 1}, {"web": 1, "art": 1}, {"web": 0, "art": 1}]


def sources():
    return {"web": Numbers(1000), "art": Numbers(1000, first=1000)}


def mixture(epoch, **options):
    return Mixture(WEIGHTS[epoch], **{"steps_per_epoch": 50, **options})


def module(epoch, **options):
    return PrefetchDataModule(sources(), sampler=mixture(epoch, **options), batch_size=4, seed=0, num_workers=0)


def assert_each_source_goes_on(samples):
    """Each source has given the start of the order that it has when it is mixed with nothing."""
    for name, is_its in (("web", lambda n: n < 1000), ("art", lambda n: n >= 1000)):
        alone = Mixture({other: float(other == name) for other in WEIGHTS[0]})
        order = flat(Loader(sources(), 4, sampler=alone, seed=0))
        served = list(filter(is_its, samples))
        assert served == order[: len(served)]


def scheduled(checkpoint=None, first=0, callbacks=()):
    data, model = module(first), Recorder()
    change = LambdaCallback(
        on_train_epoch_end=lambda t, _: setattr(data, "sampler", mixture((t.current_epoch + 1) % 3))
    )
    runner = trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[change, *callbacks])
    runner.fit(model, data, ckpt_path=checkpoint)
    return flat(model.seen["train"])


def test_new_weights_on_reload():
    samples = scheduled()
    assert len(set(samples)) == 600
    assert_each_source_goes_on(samples)
    art_by_epoch = [sum(n >= 1000 for n in samples[start : start + 200]) for start in (0, 200, 400)]
    assert art_by_epoch[0] < 50 < art_by_epoch[1] < 150 < art_by_epoch[2] == 200


@pytest.mark.parametrize("step", [70, 120])
def test_a_checkpoint_holds_the_earlier_weights(step):
    save = LambdaCallback(on_train_batch_end=lambda t, *_: t.global_step == step and t.save_checkpoint("mid.ckpt"))
    unbroken = scheduled(callbacks=[save])
    torch.load("mid.ckpt", weights_only=True)
    assert scheduled("mid.ckpt", first=step // 50) == unbroken[4 * step :]


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 60}, {"keep_order": False}])
@pytest.mark.parametrize("stop", [50, 20])
def test_a_run_resumes_with_other_weights(stop, options):
    before, after = Recorder(), Recorder()
    first = trainer(max_steps=stop)
    first.fit(before, module(0))
    first.save_checkpoint("stopped.ckpt")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer().fit(after, module(1, **options), ckpt_path="stopped.ckpt")
    (said,) = [str(warning.message) for warning in caught if "Since the checkpoint" in str(warning.message)]
    assert "Each source goes on from where it was" in said
    assert "interrupted" not in said
    assert_each_source_goes_on(flat(before.seen["train"] + after.seen["train"]))
    assert sum(n >= 1000 for n in flat(after.seen["train"])) > len(after.seen["train"]) * 1.2


def test_a_modules_own_loaders_under_the_callback_and_a_second_fit():
    class Scheduled(Recorder):
        def train_dataloader(self):
            return Loader(sources(), 4, sampler=mixture(self.current_epoch), seed=0)

    model = Scheduled()
    runner = trainer(reload_dataloaders_every_n_epochs=1, callbacks=[PrefetchCallback()])
    runner.fit(model)
    runner.fit_loop.max_epochs = 3
    runner.fit(model)
    assert len(model.seen["train"]) == 150
    assert_each_source_goes_on(flat(model.seen["train"]))


def test_a_loader_outside_a_trainer():
    loader = Loader(sources(), 4, sampler=(sampler := mixture(0)), seed=0)
    samples = flat(loader)
    sampler.weights = mixture(1).weights
    samples += flat(loader)
    other = Loader(sources(), 4, sampler=mixture(2), seed=0)
    with pytest.warns(UserWarning, match="Each source goes on"):
        other.load_state_dict(loader.state_dict())
    samples += flat(other)
    assert len(samples) == 600
    assert_each_source_goes_on(samples)
