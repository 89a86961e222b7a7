"""The callback and the DataModule for code that imports ``lightning``."""

from lightning.pytorch import Callback, LightningDataModule

from lit_prefetch._lightning.callback import CallbackBase
from lit_prefetch._lightning.datamodule import DataModuleBase


class PrefetchCallback(CallbackBase, Callback):  # type: ignore[misc]
    __doc__ = CallbackBase.__doc__
    __module__ = "lit_prefetch"


class PrefetchDataModule(DataModuleBase, LightningDataModule):  # type: ignore[misc]
    __doc__ = DataModuleBase.__doc__
    __module__ = "lit_prefetch"
