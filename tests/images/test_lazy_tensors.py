"""Ordinary code cannot tell a lazy tensor from a real one. This needs no Triton, so it runs on every torch."""

import json

import pytest

from tests.scripts import run_script


@pytest.mark.slow
@pytest.mark.parametrize(("calls", "at_least"), [("probes", 290), ("sweep", 1200)])
def test_each_call_gives_the_real_tensors_result(calls, at_least):
    count, differing = json.loads(run_script("-m", "tests.images.lazy_probes", calls).stdout.splitlines()[-1])
    assert count >= at_least
    assert differing == []
