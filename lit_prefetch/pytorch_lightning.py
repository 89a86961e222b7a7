"""The callback and the DataModule for code that imports ``pytorch_lightning``."""

from pytorch_lightning import Callback, LightningDataModule

from lit_prefetch._lightning.callback import CallbackBase
from lit_prefetch._lightning.datamodule import DataModuleBase

__all__ = ["PrefetchCallback", "PrefetchDataModule"]


class PrefetchCallback(CallbackBase, Callback):  # type: ignore[misc]
    __doc__ = CallbackBase.__doc__


class PrefetchDataModule(DataModuleBase, LightningDataModule):  # type: ignore[misc]
    __doc__ = DataModuleBase.__doc__
