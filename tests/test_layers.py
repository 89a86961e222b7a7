import ast

from tests.helpers import ROOT, run

LAYERS = "_core tensors threads images samplers datasets _loading dali _lightning pytorch_lightning diagnose app"


def test_imports_go_down_only():
    rank = {name: number for number, name in enumerate(LAYERS.split())}
    upward = []
    for path in (ROOT / "lit_prefetch").rglob("*.py"):
        layer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if layer in rank else ():
            parts = (getattr(node, "module", None) or "").split(".")
            if parts[0] == "lit_prefetch" and len(parts) > 1 and rank[parts[1]] > rank[layer]:
                upward.append((path.name, node.module))
    assert upward == []


def test_heavy_modules_load_only_where_they_are_used():
    code = """
import sys
def loaded(*names): return [name for name in names if name in sys.modules]
from lit_prefetch._autoload import for_lightning
assert for_lightning() == [] and not loaded("torch", "numpy")
from lit_prefetch import Loader, Prefetcher, dali, datasets, images, samplers, tensors
assert not loaded("lightning", "hydra", "nvidia.dali", "google.protobuf", "simplejpeg", "scipy")
from lit_prefetch import PrefetchDataModule
print(loaded("hydra", "nvidia.dali", "simplejpeg", "pytorch_lightning"))
"""
    assert run("-c", code).stdout.strip() == "[]"
