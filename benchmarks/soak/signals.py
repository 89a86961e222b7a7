"""Stop real jobs with real signals at random times. Each must end within seconds, and resume exactly."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers import ROOT, free_port, python_path
from tests.lightning.preemption import draw_job

# By name: the launcher, and the number of ranks.
LAUNCHES = {
    "one process": (None, 1),
    "Lightning's launcher, two ranks": (None, 2),
    "torchrun, one rank": ("torchrun", 1),
    "torchrun, two ranks": ("torchrun", 2),
}
TARGETS = ("the first process", "one rank", "every process")
LONGEST_ENDING = 15.0
LONGEST_RUN = 180.0
LATEST_SIGNAL = 0.5


class Problem(Exception):
    pass


class Run:
    """One start of a job in `folder`."""

    def __init__(self, folder, launch, job):
        self.folder = Path(folder)
        launcher, self.ranks = LAUNCHES[launch]
        for old in self.folder.glob("rank-*"):
            old.unlink()
        command = ["-m", "benchmarks.soak.job", str(self.ranks), json.dumps(job)]
        if launcher:
            where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
            command = ["-m", "torch.distributed.run", f"--nproc-per-node={self.ranks}", *where, *command]
        with open(self.folder / "log.txt", "w") as log:
            self.process = psutil.Popen(
                [sys.executable, *command],
                cwd=folder,
                env={**os.environ, **python_path(ROOT), "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A job that is started in the background would inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.seen = {self.process}

    def everyone(self):
        with suppress(psutil.NoSuchProcess):
            self.seen.update(self.process.children(recursive=True))
        return [process for process in self.seen if is_alive(process)]

    def read(self, suffix):
        return [path.read_text() for path in sorted(self.folder.glob(f"rank-*.{suffix}"))]

    def has_begun(self):
        return "".join(self.read("pid")).count("\n") == self.ranks

    def wait_until(self, condition, seconds, what):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                for process in self.everyone():
                    process.kill()
                self.fail(f"it did not {what} within {seconds:g} s")
            time.sleep(0.01)

    def fail(self, why):
        raise Problem(f"{why}\n{(self.folder / 'log.txt').read_text()[-3000:]}")

    def finish(self, seconds=LONGEST_RUN):
        """Wait until no process of the job is left. Return the job's outcome, if it has reached its end."""
        self.wait_until(lambda: not self.everyone(), seconds, "end")
        self.process.wait()
        outcome = self.folder / "outcome.json"
        return json.loads(outcome.read_text()) if outcome.exists() else None

    def stop(self, rng):
        """Return how long it took to end, or `None` if the signal came after the fit."""
        self.wait_until(lambda: self.has_begun() or not self.everyone(), LONGEST_RUN, "begin")
        if not self.has_begun():
            self.fail("it failed to begin")
        time.sleep(rng.uniform(0, LATEST_SIGNAL))
        number, target = rng.choice([signal.SIGTERM, signal.SIGTERM, signal.SIGINT]), rng.choice(TARGETS)
        rank = int(rng.choice(self.read("pid")))
        chosen = {"the first process": self.process.pid, "one rank": rank}.get(target)
        began = time.time()
        for process in self.everyone():
            if chosen in (None, process.pid):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        outcome = self.finish(LONGEST_ENDING)
        took = time.time() - began
        steps = self.read("step")
        checkpoint = self.folder / "checkpoints/on_exception.ckpt"
        if outcome is not None or (not steps and "`Trainer.fit` stopped" in (self.folder / "log.txt").read_text()):
            return None
        if len(steps) != self.ranks or len(set(steps)) != 1:
            self.fail(f"{number.name} to {target} stopped the ranks at steps {steps}")
        if not checkpoint.exists() or checkpoint.stat().st_mtime < began - 0.01:
            self.fail(f"{number.name} to {target} left no checkpoint")
        return took


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stop_and_resume(launch, job, rng, most_stops):
    """Return the seconds that each stop took. It raises if the job does not end as an unbroken one does."""
    seconds = []
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as stopped:
        run = Run(unbroken, launch, job)
        expected = run.finish() or run.fail("the unbroken job failed")
        while len(seconds) < most_stops and (took := Run(stopped, launch, job).stop(rng)) is not None:
            seconds.append(took)
        run = Run(stopped, launch, job)
        if run.finish() != expected:
            run.fail("it ended on other weights")
    return seconds


def draw_job_for(launch, rng):
    while True:
        job = draw_job(rng, share_with_workers=0.5)
        # DDP does not reduce the gradients of layers that are unfrozen later, nor run without a backward pass.
        suits_ddp = job.callbacks != "fine-tuning" and not (job.callbacks == "stochastic averaging" and job.batch_norm)
        is_long = job.options != "max_steps" and job.callbacks != "early stopping"
        if is_long and (suits_ddp or LAUNCHES[launch][1] == 1):
            return job


def soak(wanted, seed):
    """Send so many signals, and return what went wrong."""
    seconds, counts, problems, jobs = [], Counter(), [], 0
    while len(seconds) + len(problems) < wanted:
        rng = random.Random(f"{seed}/{jobs}")
        launch = list(LAUNCHES)[jobs % len(LAUNCHES)]
        job = draw_job_for(launch, rng)
        jobs += 1
        try:
            taken = stop_and_resume(launch, job, rng, min(8, wanted - len(seconds) - len(problems)))
        except Problem as problem:
            problems.append(f"Job {jobs}, {launch}, {job}: {problem}")
            print(problems[-1], flush=True)
            continue
        seconds += taken
        counts[launch] += len(taken)
        print(f"Job {jobs}, {launch}: {len(taken)} stops, and the same weights", flush=True)
    slowest = max(seconds, default=0)
    print(f"{len(seconds)} of {wanted} stops resumed exactly, and the slowest took {slowest:.1f} s: {dict(counts)}")
    return problems
