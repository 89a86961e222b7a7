"""Take out work that Hydra repeats for each command. It takes longer than a tiny fit, and no result depends on it."""

import copy
import functools

import yaml
from hydra._internal.hydra import Hydra
from omegaconf import _utils, base, grammar_parser

from lit_prefetch.app import cli

GROUPS = ("data", "sampler", "model", "trainer")


def _parse_each_text_once():
    _utils.parse = base.parse = functools.cache(grammar_parser.parse)
    stock_load = yaml.load
    known = {}

    def load(stream, Loader):
        if Loader.__name__ != "OmegaConfLoader":
            return stock_load(stream, Loader)
        text = stream if isinstance(stream, str) else stream.read()
        if text not in known:
            known[text] = stock_load(text, Loader)
        return copy.deepcopy(known[text])

    yaml.load = load


def _compose_once_a_command():
    """Hydra composes the config to find `hydra.mode`, which no test sets. We do so to find a wrong key."""
    Hydra.get_mode = lambda *_, **__: None
    stock_wrong_key = cli.wrong_key
    right = set()

    def wrong_key(overrides):
        pairs = (override.partition("=")[::2] for override in overrides)
        keys = frozenset((key, value) if key in GROUPS else key for key, value in pairs)
        if any(keys <= known and _choices(keys) == _choices(known) for known in right):
            return None
        advice = stock_wrong_key(overrides)
        if advice is None:
            right.add(keys)
        return advice

    cli.wrong_key = wrong_key


def _choices(keys):
    return {key for key in keys if isinstance(key, tuple)}


def install():
    _parse_each_text_once()
    _compose_once_a_command()
