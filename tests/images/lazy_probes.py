"""What ordinary code sees of a lazy tensor, against the real one. A fault may crash Python, so this is a script.

Usage: python -m tests.images.lazy_probes probes|sweep. It prints the number of calls, and then those that differ.
"""

import copy
import ctypes
import functools
import io
import json
import pickle
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
from PIL import Image
from timm.data.loader import fast_collate
from torch import Tensor
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from lit_prefetch._adapters.lazy_tensors import recipe_of
from lit_prefetch.images._augmentations import KINDS
from lit_prefetch.images._context import stock_libraries
from lit_prefetch.images._fusing import opened_files, wrappers
from lit_prefetch.images._fusing.recording import start

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8))
MAKERS = {
    "floats": v1.ToTensor(),
    "bytes": v1.PILToTensor(),
    "Image": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
}


def real():
    with stock_libraries():
        return v1.ToTensor()(PICTURE)


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def many_threads(x):
    barrier = threading.Barrier(4, timeout=60)

    def read(_):
        barrier.wait()
        return float(x.sum()) + float(x.numpy().sum())

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(read, range(4)))


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def edit(x, how):
    how(x)
    return x


def collated_before_and_after_an_edit(x):
    first = torch.stack([x])
    x.mul_(2)
    return first, torch.stack([x])


def under(context, call):
    with context:
        return call()


def gradient(x):
    x.requires_grad_()
    (x * x).sum().backward()
    return x.grad, x.detach().numpy()


class Own(Tensor):
    pass


def doubled(x):
    return x * 2


@functools.cache
def scripted():
    return torch.jit.script(doubled)


PROBES = {
    "type(x) is Tensor": lambda x: type(x) is Tensor,
    "{Tensor: ..}[type(x)]": lambda x: {Tensor: 1}.get(type(x)),
    "type name": lambda x: (type(x).__name__, type(x).__module__),
    "isinstance": lambda x: (isinstance(x, Tensor), torch.is_tensor(x), isinstance(x, torch.FloatTensor), x.type()),
    "shape, strides": lambda x: (x.shape, x.stride(), x.dtype, x.device, len(x)),
    "x.float()/255": lambda x: x.float() / 255,
    "x.float() is x": lambda x: x.float() is x,
    "x[0]": lambda x: x[0],
    "x[[2,1,0]]": lambda x: x[[2, 1, 0]],
    "for c in x": lambda x: list(x),
    "x.mean().item()": lambda x: x.mean().item(),
    "repr": repr,
    "tolist": lambda x: x.tolist(),
    "numpy()": lambda x: x.numpy(),
    "np.asarray": np.asarray,
    "np.array([x, x])": lambda x: np.array([x, x]),
    "np.stack": lambda x: np.stack([x, x]),
    "ndarray * x": lambda x: np.multiply(np.float32(2), x),
    "np.from_dlpack": np.from_dlpack,
    "permute.numpy": lambda x: x.permute(1, 2, 0).numpy(),
    "detach.cpu.numpy": lambda x: x.detach().cpu().numpy(),
    "x.data": lambda x: x.data,
    "x.data.mul_": lambda x: edit(x, lambda x: x.data.mul_(2)),
    "x.data = y": lambda x: edit(x, lambda x: setattr(x, "data", torch.ones(2))),
    "y.data = x": lambda x: edit(torch.ones(2), lambda y: setattr(y, "data", x)),
    "data_ptr": lambda x: ctypes.string_at(x.data_ptr(), 16),
    "storage": lambda x: x.untyped_storage().tolist()[:16],
    "x.mul_(2)": lambda x: (x.mul_(2) is x, x),
    "x[0] = 1": lambda x: edit(x, lambda x: x.__setitem__(0, 1)),
    "x[:, a:b, c:d] = v": lambda x: edit(
        x, lambda x: x.__setitem__((slice(None), slice(1, 4), slice(2, 40)), torch.ones(3, 1, 1))
    ),
    "y[0] = x": lambda x: edit(torch.zeros(2, 3, 12, 12), lambda y: y.__setitem__(0, x)),
    "out=x": lambda x: edit(x, lambda x: torch.add(real(), 1, out=x)),
    "edit a view": lambda x: edit(x, lambda x: x[1].zero_()),
    "edit by numpy": lambda x: edit(x, lambda x: x.numpy().fill(3)),
    "view, then edit": lambda x: (x[0], x.add_(1), x.numpy()),
    "unsqueeze_": lambda x: edit(x, lambda x: x.unsqueeze_(0)),
    "transpose_": lambda x: edit(x, lambda x: x.transpose_(1, 2)),
    "clone, then edit": lambda x: (x.clone(), x.zero_()),
    "stack, then edit": lambda x: (torch.stack([x, real()]), x.zero_()),
    "copy.copy": copy.copy,
    "deepcopy": lambda x: copy.deepcopy([x, x, x.clone(), real()]),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": saved,
    "to the main process": lambda x: pickle.loads(ForkingPickler.dumps(x)),
    "share_memory_": lambda x: x.share_memory_(),
    "kept in a cache": collated_before_and_after_an_edit,
    "attribute": lambda x: (setattr(x, "tag", 1), x + 1, x.numpy(), x.tag),
    "weakref": lambda x: (lambda ref: (x + 1, x.numpy(), ref() is x))(weakref.ref(x)),
    "dict key": lambda x: (lambda d: (x.numpy(), d[x]))({x: 1}),
    "another thread": lambda x: in_thread(lambda: x + 1),
    "another thread, numpy": lambda x: in_thread(x.numpy),
    "four threads": many_threads,
    "torch.stack": lambda x: torch.stack([x, x]),
    "torch.stack(dim=1)": lambda x: torch.stack([x, x], 1),
    "torch.cat": lambda x: torch.cat([x, x]),
    "default_collate": lambda x: default_collate([x, real()]),
    "default_collate, real first": lambda x: default_collate([real(), x]),
    "pad_sequence": lambda x: torch.nn.utils.rnn.pad_sequence([x, x]),
    "fast_collate": lambda x: fast_collate([(x, 0)])[0],
    "torch.tensor(x)": torch.tensor,
    "torch.as_tensor(x)": torch.as_tensor,
    "torch.asarray(x)": lambda x: torch.asarray(x, copy=True),
    "torch.Tensor(x)": lambda x: Tensor(x),
    "torch.FloatTensor(x)": lambda x: torch.FloatTensor(x),
    "Variable(x)": lambda x: torch.autograd.Variable(x),
    "nn.Parameter(x)": lambda x: torch.nn.Parameter(x),
    "x.new_tensor(x)": lambda x: real().new_tensor(x),
    "x.new(2)": lambda x: x.new(2).zero_(),
    "as_subclass": lambda x: x.as_subclass(Own),
    "Own(x)": lambda x: Own(x),
    "_make_subclass": lambda x: Tensor._make_subclass(Own, x),
    "tv_tensors.Image(x)": lambda x: tv_tensors.Image(x),
    "tv_tensors.Mask(x)": lambda x: tv_tensors.Mask(x),
    "x * Mask": lambda x: tv_tensors.Mask(real()) * x,
    "v2.ToDtype({Tensor: ..})": lambda x: v2.ToDtype({Tensor: torch.float64, "others": None})(x),
    "v2.Resize": lambda x: v2.Resize(6)(x),
    "ToPILImage": lambda x: v1.ToPILImage()(x).tobytes(),
    "Normalize(inplace)": lambda x: (v1.Normalize([0.5], [0.3], True)(x) is x, x),
    "RandomErasing": lambda x: (v1.RandomErasing(1, value="random")(x), x),
    "autograd": gradient,
    "TorchScript": lambda x: scripted()(x),
    "inference_mode": lambda x: (under(torch.inference_mode(), lambda: x + 1), x.add_(1), x.is_inference()),
    "autocast": lambda x: (under(torch.autocast("cpu"), lambda: x @ x).float(), x),
    "x * 2 - 1": lambda x: x * 2 - 1,
    "1 - x": lambda x: 1 - x,
    "x.half()": lambda x: x.half(),
    "x.double()": lambda x: x.double(),
    "x.byte()": lambda x: (x * 255).byte(),
    "x * a row": lambda x: x * torch.arange(12.0),
    "x / 0": lambda x: x / 0,
    "floor division": lambda x: torch.div(x, 0.3, rounding_mode="floor"),
    "x *= 2 with an alias": lambda x: (x.as_subclass(Tensor), x.mul_(2)),
    "x[...] = 0.5": lambda x: edit(x, lambda x: x.__setitem__((..., slice(-3, None), slice(4)), 0.5)),
    "erased with itself": lambda x: edit(x, lambda x: x.__setitem__((..., slice(None), slice(None)), x)),
    "erased with a wrong shape": lambda x: edit(
        x, lambda x: x.__setitem__((..., slice(3), slice(3)), torch.ones(2, 1, 1))
    ),
    "stack of other sizes": lambda x: torch.stack([x, real()[:, :5]]),
    "stack of other dtypes": lambda x: torch.stack([x, real().half()]),
    "stack of one": lambda x: torch.stack([x]),
    "an edited stack": lambda x: torch.stack([x, x]).mul_(2),
    "Own(data=x)": lambda x: tv_tensors.Image(data=x),
}


# Outside a worker, default collation keeps the layout of its samples.
ONLY_FOR_FLOATS = ("default_collate", "default_collate, real first")
# These tell one object from another, read memory that was never written, or need a device.
NOT_COMPARABLE = (
    "__class__ __dict__ __dir__ __hash__ __init__ __sizeof__ _cdata __getstate__ __reduce__ _python_dispatch"
)
NOT_COMPARABLE_WORDS = ("data_ptr", "empty", "new(", "resize", "share_memory", "cuda", "xpu", "mtia", "pin_m", "fbgemm")


def every_function():
    """Each method and property of a tensor, and each function of torch, with simple arguments."""
    calls = {}
    others = {"": tuple, "y": lambda: (real(),), "1": lambda: (1,), "0, 1": lambda: (0, 1)}
    for name in sorted(set(dir(Tensor)) - set(NOT_COMPARABLE.split())):
        if not callable(getattr(Tensor, name, None)):
            calls[f"x.{name}"] = lambda x, name=name: getattr(x, name)
            continue
        for label, rest in others.items():
            calls[f"x.{name}({label})"] = lambda x, name=name, rest=rest: getattr(x, name)(*rest())
        calls[f"y.{name}(x)"] = lambda x, name=name: getattr(real(), name)(x)
    arguments = {
        "x": lambda x: (x,),
        "x, y": lambda x: (x, real()),
        "y, x": lambda x: (real(), x),
        "x, 1": lambda x: (x, 1),
        "[x, y]": lambda x: ([x, real()],),
    }
    for name in dir(torch._C._VariableFunctions):
        if not name.startswith("_") and hasattr(torch, name):
            for label, make in arguments.items():
                calls[f"torch.{name}({label})"] = lambda x, name=name, make=make: getattr(torch, name)(*make(x))
    return {name: call for name, call in calls.items() if not any(word in name for word in NOT_COMPARABLE_WORDS)}


def facts(value):
    if isinstance(value, Tensor):
        values = value.detach().as_subclass(Tensor).to_dense().resolve_conj().resolve_neg().contiguous().flatten()
        return (
            type(value),
            value.dtype,
            value.shape,
            value.layout == torch.strided and value.stride(),
            repr(values.tolist()),
        )
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return [facts(part) for part in value] if isinstance(value, list | tuple) else value


def outcome(call, make, is_lazy):
    torch.manual_seed(0)
    x = make(PICTURE)
    assert (recipe_of(x) is not None) == is_lazy
    try:
        return repr((facts(call(x)), facts(x)))
    except Exception as error:
        return type(error)


def differing(calls, makers, with_errors):
    cases = {(name, kind): (call, MAKERS[kind]) for name, call in calls.items() for kind in makers}
    cases = {key: case for key, case in cases.items() if key[0] not in ONLY_FOR_FLOATS or key[1] == "floats"}
    expected = {key: outcome(*case, False) for key, case in cases.items()}
    if not with_errors:
        expected = {key: text for key, text in expected.items() if isinstance(text, str) and " at 0x" not in text}
        expected = {key: text for key, text in expected.items() if text == outcome(*cases[key], False)}
    with wrappers.fetching(gpu_steps=KINDS):
        assert start.obstacle() is None
        return len(expected), [key for key, text in expected.items() if outcome(*cases[key], True) != text]


if __name__ == "__main__":
    torch.set_num_threads(1)
    opened_files.FEWEST_PIXELS = 1
    warnings.simplefilter("ignore")
    is_sweep = sys.argv[1] == "sweep"
    print(json.dumps(differing(every_function(), ["floats"], False) if is_sweep else differing(PROBES, MAKERS, True)))
