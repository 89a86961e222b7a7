"""One run of a job that `signals.py` stops. Its arguments are the number of ranks, and the job as JSON."""

import json
import os
import random
import sys
import time
from pathlib import Path

from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.lightning.preemption import Job, outcome

STEP_SECONDS = 0.03


class Uneven(Callback):
    """Each rank takes its own time, so that one is often in its step while the other waits for it."""

    def __init__(self):
        self.pause = random.SystemRandom().uniform

    def on_fit_start(self, trainer, module):
        Path(f"rank-{trainer.global_rank}.pid").write_text(f"{os.getpid()}\n")

    def wait(self, *_, **__):
        time.sleep(self.pause(0, 2 * STEP_SECONDS))

    on_before_backward = on_validation_batch_start = on_train_epoch_start = on_train_epoch_end = wait

    def on_exception(self, trainer, module, exception):
        Path(f"rank-{trainer.global_rank}.step").write_text(str(trainer.global_step))


if __name__ == "__main__":
    ranks, job = int(sys.argv[1]), Job(*json.loads(sys.argv[2]))
    options = {"devices": ranks, "strategy": "ddp"} if ranks > 1 else {}
    try:
        model = job.fit("checkpoints", callbacks=[Uneven()], max_epochs=8, **options)
    except SIGTERMException:
        sys.exit(143)
    if model.trainer.is_global_zero:
        Path("outcome.part").write_text(json.dumps(outcome(model)))
        os.replace("outcome.part", "outcome.json")
