"""Each new Python that a test starts runs this first. It sees two CPUs, and imports Lightning and exits sooner.

The garbage collector pauses while a large library is imported, and leaves the objects from then alone afterwards.
torchmetrics is told that matplotlib and SciPy are missing. No test uses them through it, and they take a second.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

import machine

LARGE = {"torch", "torchvision", "lightning", "pytorch_lightning"}


class LargeLibraryLoader(SourceFileLoader):
    def exec_module(self, module):
        if not gc.isenabled():  # Another large library imports this one.
            return super().exec_module(module)
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            gc.freeze()
            gc.enable()


class MetricsLoader(SourceFileLoader):
    def exec_module(self, module):
        if "scipy" in sys.modules:
            return super().exec_module(module)
        sys.modules["scipy"] = None
        try:
            super().exec_module(module)
        finally:
            del sys.modules["scipy"]


class MetricsImportsLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        module._MATPLOTLIB_AVAILABLE = module._SCIPI_AVAILABLE = False


LOADERS = {
    **dict.fromkeys(LARGE, LargeLibraryLoader),
    "torchmetrics": MetricsLoader,
    "torchmetrics.utilities.imports": MetricsImportsLoader,
}


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in LOADERS else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = LOADERS[name](name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
machine.show_two_cpus()
