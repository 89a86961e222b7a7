"""The parser behind ``LightningCLI``."""

from lit_prefetch._adapters.classes import has_base_named


def refuse_unapplied_override(name: str, value: object) -> None:
    """If an override fits none of an argument's classes, the parser passes the override itself as the value.

    That is a tuple of two strings, which would pass for a dataset.
    """
    if has_base_named(value, "NestedArg"):
        assert isinstance(value, tuple)
        key, text = value
        raise ValueError(
            f"the override {key}={text} cannot be applied to {name}. Check its spelling and its type. The class must "
            "derive from torch's Dataset or Sampler, or from one of ours; for any other, edit the config file."
        )
    if type(value) is dict:
        for key, part in value.items():
            refuse_unapplied_override(f"{name}[{key!r}]", part)
    elif type(value) is list and value:
        refuse_unapplied_override(f"the end of {name}", value[-1])  # The parser overrides only a list's last item.
