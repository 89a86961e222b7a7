"""Take out work that Hydra repeats for each command. It takes longer than a tiny fit, and no result depends on it."""

import copy
import functools

import yaml
from hydra._internal.hydra import Hydra
from omegaconf import _utils, base, grammar_parser

from lit_prefetch.app import cli
from lit_prefetch.app.overrides import _GROUPS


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
    accepted = set()

    def wrong_key(overrides):
        keys = frozenset(map(_without_plain_value, overrides))
        if keys in accepted:
            return None
        advice = stock_wrong_key(overrides)
        if advice is None:
            accepted.add(keys)
        return advice

    cli.wrong_key = wrong_key


def _without_plain_value(override):
    """Only a group's value decides which keys exist."""
    key = override.partition("=")[0]
    return override if key in _GROUPS else key


def install():
    _parse_each_text_once()
    _compose_once_a_command()
