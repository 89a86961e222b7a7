"""Which cases `make test` runs. `--all` adds the others.

- An `extra` case repeats, on one more input, a claim that another case checks.
- Of a test that is marked `each_value_once`, enough combinations run to use each value of each argument.
"""

import os
from collections import defaultdict

import pytest


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.extra)


def seeds(count):
    """For a test that draws its input. Half are extra, and `LIT_PREFETCH_TEST_ROUNDS` replaces the count."""
    if rounds := os.environ.get("LIT_PREFETCH_TEST_ROUNDS"):
        return range(int(rounds))
    return [seed if seed < count // 2 else extra(seed) for seed in range(count)]


def _values(item):
    return {(name, repr(value)) for name, value in item.callspec.params.items()}


def _covering(items):
    chosen = []
    unused = set().union(*map(_values, items))
    while unused:
        chosen.append(max(items, key=lambda item: len(_values(item) & unused)))
        unused -= _values(chosen[-1])
    return chosen


def left_out(items):
    found = {item for item in items if item.get_closest_marker("extra")}
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("each_value_once") and item not in found:
            by_test[item.function].append(item)
    for cases in by_test.values():
        found |= set(cases) - set(_covering(cases))
    return found
