"""A pretend CUDA device for a CPU build of torch 2.13. It needs a C++ compiler, and a process of its own.

Tensors say "cuda" and hold CPU values. They follow CUDA's autocast and its rule against mixing devices, and a wait for
the device is an error under torch.cuda.set_sync_debug_mode("error"). It says nothing of kernels, Triton, NCCL or speed.

    python tests/pretend_cuda/pretend.py hilp.py --steps 4 --dtype bfloat16
    PYTHONPATH=tests/pretend_cuda pytest -p pretend -m "gpu and not real_gpu"
"""

import ctypes
import importlib.util
import runpy
import subprocess
import sys
import tempfile
import types
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:  # the guard must be loaded before torch is imported
    home, library = Path(importlib.util.find_spec("torch").origin).parent, f"{folder}/guard.so"
    source = Path(__file__).with_name("guard.cpp")
    flags = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
    try:
        subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", library, *flags], check=True)
        ctypes.CDLL(library)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"the pretend device does not build here ({type(error).__name__})", file=sys.stderr)
        sys.exit(77)  # the usual status for a test that is skipped

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

WAITING = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "_unique2", "repeat_interleave")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
settings = {"sync": "default"}


def wait(why):
    if settings["sync"] == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {why}")


class OnGPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, x):
        self = cls._make_wrapper_subclass(cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype, device="cuda:0")
        self.x = x
        return self

    def __tensor_flatten__(self):
        return ["x"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnGPU(inner["x"])

    def tolist(self):
        wait("tolist")
        return self.x.tolist()

    def __reduce_ex__(self, protocol):
        return self.x.clone().__reduce_ex__(protocol)

    def __repr__(self):
        return f"OnGPU({self.x})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


def run(op, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    on_cpu = [t for t in tensors if not isinstance(t, OnGPU)]
    from_gpu, device, name = len(on_cpu) < len(tensors), kwargs.get("device"), op.overloadpacket.__name__
    to_gpu = from_gpu if device is None else device.type == "cuda"
    if not from_gpu and not to_gpu:
        return op(*args, **kwargs)
    if op._can_decompose() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result

    if name in ("_to_copy", "copy_"):
        blocking = not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
        if (on_cpu or not to_gpu) and blocking:
            wait("copy")
    elif name in INDEXING and isinstance(args[0], OnGPU):
        if any(i is not None and (i.dtype == torch.bool or not isinstance(i, OnGPU)) for i in args[1]):
            wait("a mask, or an index on the CPU")
    elif from_gpu and any(t.dim() > 0 or (name.endswith("_") and t is args[0]) for t in on_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if name in WAITING:
        wait(name)

    values, options = tree_map_only(OnGPU, lambda t: t.x, (args, kwargs))
    if device is not None:
        options = options | {"device": torch.device("cpu")}
    with torch._C._DisableAutocast():
        if op is torch.ops.aten.addmm.dtype_out:  # CUDA alone has it
            result = options["out"].copy_(values[0] + values[1].float() @ values[2].float())
        else:
            result = op(*values, **options)
    if name == "copy_":
        return args[0]
    if not to_gpu:
        return result
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags and isinstance(result, torch.Tensor):
        return kwargs.get("out", args[0])
    result = tree_map_only(torch.Tensor, OnGPU, result)
    return return_and_correct_aliasing(op, args, kwargs, result) if from_gpu and result is not None else result


class Everywhere(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


class NoGrad(torch.no_grad):
    """Stands for inference_mode, which wrapper subclasses do not support."""

    def __new__(cls, *_):
        return object.__new__(cls)

    def __init__(self, *_):
        super().__init__()


card = types.SimpleNamespace(total_memory=85e9, major=9, minor=0, name="pretend")
answers = dict(
    is_available=True, device_count=1, current_device=0, is_bf16_supported=True, get_device_properties=card,
    is_current_stream_capturing=False, get_rng_state=torch.zeros(1),
    _lazy_init=None, set_device=None, set_rng_state=None, manual_seed_all=None, synchronize=None,
)  # fmt: skip
for function, answer in answers.items():
    setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
torch.cuda.set_sync_debug_mode = lambda mode: settings.update(sync=mode)
torch.Tensor.pin_memory = lambda self: self
torch.inference_mode = NoGrad
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)
Everywhere().__enter__()

if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
