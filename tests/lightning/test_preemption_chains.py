"""Any chain of stops ends on the unbroken run's weights. `LIT_PREFETCH_TEST_ROUNDS=1000` draws more chains."""

import random
import signal

import pytest

from tests.lightning.preemption import Failed, Killed, Stop, draw_job
from tests.selection import seeds

# By hook: about how often a fit calls it.
HOOKS = {
    "on_fit_start": 1,
    "on_train_start": 1,
    "on_train_epoch_start": 4,
    "on_train_batch_start": 20,
    "on_before_backward": 20,
    "on_before_optimizer_step": 10,
    "on_train_batch_end": 20,
    "on_validation_start": 4,
    "on_validation_batch_end": 6,
    "on_validation_epoch_end": 4,
    "on_validation_end": 4,
    "on_train_epoch_end": 4,
    "on_train_end": 1,
}
# An error in another hook leaves the work of that hook's other callers half done.
FAILING = ("on_train_batch_start", "on_validation_start", "on_validation_batch_end", "on_validation_epoch_end")


def draw_stop(rng):
    cause = rng.choice([signal.SIGTERM, signal.SIGTERM, signal.SIGINT, Failed, Killed])
    hook = rng.choice(FAILING if cause is Failed else list(HOOKS))
    # A first call makes two stops in a row.
    return Stop(cause, hook, 1 if rng.random() < 0.3 else rng.randint(1, HOOKS[hook]))


@pytest.mark.parametrize("seed", seeds(40))
def test_a_chain_of_stops(seed):
    rng = random.Random(seed)
    job = draw_job(rng)
    stops = [draw_stop(rng) for _ in range(rng.randint(1, 4))]
    assert job.result(stops) == job.result(), f"{job} {stops}"
