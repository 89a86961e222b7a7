"""The DataModule for code that imports ``lightning``."""

from lightning.pytorch import LightningDataModule

from lit_prefetch._lightning.datamodule import DataModuleBase


class PrefetchDataModule(DataModuleBase, LightningDataModule):  # type: ignore[misc]
    __doc__ = DataModuleBase.__doc__
    __module__ = "lit_prefetch"
