"""Take out work that Triton's interpreter repeats for each operation. No result depends on it."""

import dataclasses

from lightning_utilities.core.imports import RequirementCache


def _by_name(function):
    """Cache a function of a Triton type. Not all of those can be hashed."""
    known = {}

    def cached(kind):
        if kind.name not in known:
            known[kind.name] = function(kind)
        return known[kind.name]

    return cached


def _remember_attributes(kind, key_of):
    """Give a new object the attributes of an earlier one with the same key. Only its first argument is its own."""
    stock_init = kind.__init__
    first_name = stock_init.__code__.co_varnames[1]
    known = {}

    def init(self, first, second):
        key = key_of(first, second)
        if key not in known:
            stock_init(self, first, second)
            known[key] = {**vars(self), first_name: None}
        vars(self).update(known[key])
        setattr(self, first_name, first)

    kind.__init__ = init


def _patch_the_language_once_a_launch(interpreter):
    """It would replace all functions of the language at each call of a device function."""
    stock_patch = interpreter._patch_lang
    stock_launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return stock_patch(function)

    def launch(*args, **kwargs):
        patched_modules.clear()
        return stock_launch(*args, **kwargs)

    interpreter._patch_lang = patch
    interpreter.GridExecutor.__call__ = launch


def install():
    if not RequirementCache("triton>=3.6"):
        return
    import triton.language as tl
    from triton.runtime import interpreter

    # It checks each sum for overflow with eight more operations, and reports one only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    _remember_attributes(tl.block_type, lambda element, shape: (element.name, *map(int, shape)))
    _remember_attributes(tl.tensor, lambda _, kind: kind.name)
    _patch_the_language_once_a_launch(interpreter)
