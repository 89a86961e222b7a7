"""The callback for code that imports ``lightning``. It has its own module, so that it imports no dataset."""

from lightning.pytorch import Callback

from lit_prefetch._lightning.callback import CallbackBase


class PrefetchCallback(CallbackBase, Callback):  # type: ignore[misc]
    __doc__ = CallbackBase.__doc__
    __module__ = "lit_prefetch"
