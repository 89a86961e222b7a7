"""Each new Python that a test starts runs this first. It sees two CPUs, and imports Lightning and exits sooner.

The garbage collector pauses while a large library is imported, and leaves the objects from then alone afterwards.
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


class LargeLibraryFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in LARGE else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = LargeLibraryLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, LargeLibraryFinder)
machine.show_two_cpus()
