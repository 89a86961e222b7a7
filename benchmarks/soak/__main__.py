"""Run for long with injected faults, and then stop real jobs with real signals."""

import argparse
import sys

from benchmarks.soak import faults, signals

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200, help="short epochs with faults, in this process")
parser.add_argument("--stops", type=int, default=200, help="signals to send to jobs at random times")
parser.add_argument("--seed", type=int, default=0, help="it chooses those jobs and times")

if __name__ == "__main__":
    arguments = parser.parse_args()
    problems = faults.soak(arguments.epochs) if arguments.epochs else []
    problems += signals.soak(arguments.stops, arguments.seed) if arguments.stops else []
    sys.exit(bool(problems))
