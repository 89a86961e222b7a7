import ast
import graphlib
import re

import pytest

from tests.helpers import ROOT, run

LAYERS = (
    "_adapters _utils _rng _prefetch _storage tensors threads samplers images _user_loader datasets _loader dali "
    "_cached _report _prefetcher _lightning pytorch_lightning diagnose app"
).split()
PACKAGE = ROOT / "lit_prefetch"
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def our_imports(tree):
    """A relative import counts as a name of the top package."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{'lit_prefetch.?' if node.level else node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.split(".")[0] == "lit_prefetch" and not name.endswith(".__version__")]


def upward_imports(layer, tree):
    """A name of the top package that is no layer counts as the top."""
    return [name for name in our_imports(tree) if f"{name}.".split(".")[1] not in LAYERS[: LAYERS.index(layer) + 1]]


def test_the_image_modules_have_no_import_cycle_even_for_types():
    modules = {f"lit_prefetch.{name[:-3].replace('/', '.')}": TREES[name] for name in TREES if name[:7] == "images/"}
    imports = {
        module: {other for name in our_imports(tree) for other in modules if f"{name}.".startswith(f"{other}.")}
        for module, tree in modules.items()
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("lit_prefetch.images._context") < order.index("lit_prefetch.images._backends.cpu")
    below = {other for module in modules if "._backends." in module for other in imports[module]}
    assert [other for other in below if re.search("_fusing|_cache|_deferred", other)] == []


def test_imports_go_down_only():
    layers = {name: name.split("/")[0].removesuffix(".py") for name in TREES}
    assert set(layers.values()) - set(LAYERS) == {"__init__", "__main__", "_autoload"}
    found = {name: upward_imports(layer, TREES[name]) for name, layer in layers.items() if layer in LAYERS}
    assert {name: imports for name, imports in found.items() if imports} == {}


def test_the_architecture_page_names_only_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert named
    assert [name for name in named if not (PACKAGE / name).exists() and not (ROOT / name).exists()] == []


@pytest.mark.parametrize(
    "line",
    ["import lit_prefetch.app.cli", "import lit_prefetch", "from lit_prefetch import Loader", "from ..app import cli"],
)
def test_every_form_of_an_upward_import_is_caught(line):
    assert upward_imports("images", ast.parse(line))


def checks_of_names(tree):
    """Uses of `sys.modules`, and tests of a class's or a function's name or module against a constant."""
    found = []
    for node in ast.walk(tree):
        text = ast.unparse(node) if isinstance(node, ast.Compare | ast.Call | ast.Attribute) else ""
        if text == "sys.modules" or re.match(r"[^ ]*\.__(name|module)__(\.\w+with\(| (==|!=|in|not in) )", text):
            found.append(text)
    return [text for text in found if "lit_prefetch" not in text and re.search(r"modules|['\"]", text)]


def test_only_adapters_recognise_other_libraries_by_name():
    found = {name: checks_of_names(tree) for name, tree in TREES.items()}
    assert any(found[name] for name in found if name.startswith("_adapters/"))
    assert {name: checks for name, checks in found.items() if checks and not name.startswith("_adapters/")} == {}


@pytest.mark.parametrize("library", ["torch", "lightning"])
def test_each_private_part_that_is_read_is_named_in_a_check(library):
    nodes = list(ast.walk(TREES[f"_adapters/{library}_internals.py"]))
    named = set(re.findall(r"\w+", " ".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
    read = {node.attr for node in attributes if ast.unparse(node.value) not in ("self", "queue")}  # Python's own queue.
    assert {name for name in read - named if re.fullmatch(r"_\w*[^_]", name)} == set()


@pytest.mark.slow
def test_heavy_modules_load_only_where_they_are_used():
    code = """
import sys
def loaded(*names): return [name for name in names if name in sys.modules]
from lit_prefetch._autoload import for_lightning
assert for_lightning() == [] and not loaded("torch", "numpy")
from lit_prefetch import Loader, Prefetcher, dali, datasets, images, samplers, tensors
assert not loaded("lightning", "hydra", "nvidia.dali", "google.protobuf", "simplejpeg", "scipy", "pyarrow", "triton")
from lit_prefetch import PrefetchDataModule
print(loaded("hydra", "nvidia.dali", "simplejpeg", "pytorch_lightning"))
"""
    assert run("-c", code).stdout.strip() == "[]"


@pytest.mark.slow
def test_the_callback_imports_no_dataset_or_storage_code():
    code = """
import sys
from lit_prefetch import PrefetchCallback
print([name for name in sys.modules if name.startswith(("lit_prefetch.datasets", "lit_prefetch._storage"))])
"""
    assert run("-c", code).stdout.strip() == "[]"


def test_every_package_is_installed():
    listed = set(re.findall(r'^    "(lit_prefetch[\w.]*)",$', (ROOT / "pyproject.toml").read_text(), re.M))
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in PACKAGE.rglob("__init__.py")}
    assert found <= listed
